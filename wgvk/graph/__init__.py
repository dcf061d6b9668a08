"""ComputeGraph, its values and nodes, and the operator registry."""
