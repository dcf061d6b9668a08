"""Tests an adapter against NumPy, and measures it: what `wgvk check` reports."""
