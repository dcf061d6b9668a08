"""Dtypes, tensor metadata and size expressions: pure arithmetic, no GPU."""
