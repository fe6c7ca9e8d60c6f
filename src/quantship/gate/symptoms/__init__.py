"""Tells broken output from healthy output. Every check is linear in the text's length."""
