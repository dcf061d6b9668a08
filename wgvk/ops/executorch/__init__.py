"""Operators of ExecuTorch's own, in terms of ATen's."""
