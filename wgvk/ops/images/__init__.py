"""Operators on images, signals and volumes, and the geometry that they share."""
