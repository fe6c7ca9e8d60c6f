"""Prefect tasks: names, retries and state around library calls."""
