"""Files that ship with quantship: recipes, corpus, probes, limits and toolchain locks."""
