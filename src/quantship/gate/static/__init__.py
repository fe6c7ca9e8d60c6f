"""Checks that read a GGUF and run no model."""
