"""Reads GGUF files: their container, their decoders and their vocabularies."""
