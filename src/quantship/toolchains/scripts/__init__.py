"""Programs for a toolchain's Python, where quantship itself is not installed: they import none of it."""
