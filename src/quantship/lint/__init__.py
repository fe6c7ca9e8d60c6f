"""Checks serve flags against the real vLLM, with no GPU and no weights."""
