"""Tokens per second, as a client sees them."""
