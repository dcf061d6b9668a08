"""The port: ComputeGraph, its values and its nodes."""
