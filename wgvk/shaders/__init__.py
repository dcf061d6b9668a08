"""Turns lazy tensor expressions into WGSL kernels and the dispatches that run them."""
