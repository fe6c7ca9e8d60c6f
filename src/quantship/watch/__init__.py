"""Notices new checkpoints in repos, organisations and folders."""
