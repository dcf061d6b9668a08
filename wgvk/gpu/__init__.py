"""Adapter, context, memory, pipelines and the queue. The only importer of wgpu."""

from wgvk.gpu.triton import isolate_triton

isolate_triton()

from wgvk.gpu import patches  # noqa: E402, F401  (before anything imports wgpu's backend)
