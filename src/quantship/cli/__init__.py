"""The command line. A command imports what it needs only once it is chosen."""
