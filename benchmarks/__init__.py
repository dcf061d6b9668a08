"""Times wgvk, and checks every result that it times. docs/performance.md has the method."""
