"""Locked environments for the heavy tools, built on first need and run as child processes."""
