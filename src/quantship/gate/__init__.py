"""The checks that decide whether a variant ships. Measurements are stored; judging them is cheap, and redone."""
