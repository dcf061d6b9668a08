"""One description of a decoder-only transformer, for all families, and the Programs that run it."""
