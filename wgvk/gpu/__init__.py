"""Adapter, context, memory, pipelines and the queue. The only importer of wgpu."""
