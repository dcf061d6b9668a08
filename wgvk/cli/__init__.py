"""The `wgvk` command."""
