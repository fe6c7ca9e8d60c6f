"""Tuning that all formats share: each tensor's sensitivity, the choice of types, and compensated rounding."""
