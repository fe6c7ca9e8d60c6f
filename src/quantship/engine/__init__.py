"""What serves a variant. The gate and the benchmark reach every engine through the OpenAI-compatible API."""
