"""Scripts and modules that run in a toolchain with torch."""
