"""The source in transformers, and what must agree with it."""
