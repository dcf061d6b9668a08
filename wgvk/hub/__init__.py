"""Reads Hugging Face folders of language models, without torch or transformers."""
