"""Adapter, context, memory, pipelines and the queue. The only importer of wgpu."""

from wgvk.gpu.triton import isolate_triton

isolate_triton()
