"""Scripts that run in the lm-eval toolchain."""
