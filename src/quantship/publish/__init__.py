"""Where a release goes: a folder in the Hub's layout, and the Hub."""
