"""A Hub repo at one commit, or a local folder."""
