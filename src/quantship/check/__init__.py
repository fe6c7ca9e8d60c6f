"""The gate on what anyone made: a file, a folder, an endpoint or transcripts."""
