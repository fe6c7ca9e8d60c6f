"""The quantized forms of a source, one sub-package for each format."""
