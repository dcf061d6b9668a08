"""The front ends for `torch.export` and `torch.compile`."""

from wgvk.gpu.triton import isolate_triton

isolate_triton()
