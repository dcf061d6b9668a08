"""vTensor, the staging kernels, and the copy functions of ATen."""
