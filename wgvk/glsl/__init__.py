"""Translates GLSL compute shaders to WGSL."""
