"""Program, the passes over it, its lowering to a ComputeGraph, and Model."""
