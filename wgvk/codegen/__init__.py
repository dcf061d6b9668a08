"""Lazy operands, the generator of loads and stores, and the builder that schedules kernels."""
