"""Program, the passes over it, and its lowering."""
