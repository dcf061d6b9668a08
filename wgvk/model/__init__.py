"""Model, its signatures, streams and profiles, and .wgvk files."""
