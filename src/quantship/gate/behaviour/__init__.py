"""What a served model says and does, beside what its source does."""
