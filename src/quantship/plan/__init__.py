"""What a release will do, decided before any heavy work."""
