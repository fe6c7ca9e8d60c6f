"""Turns an LLM checkpoint into a quantized release that is known to work."""
