"""The validated settings of a release."""
