"""Tuned GGUFs: a type for each tensor, rounding that compensates, a canary, and the repair of rejected variants."""
