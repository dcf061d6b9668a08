"""Operators on integer codes and packed weights."""
