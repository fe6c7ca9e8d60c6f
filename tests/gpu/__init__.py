"""`make test-gpu`: runs the paths that a CPU cannot, and writes a one-page result."""
