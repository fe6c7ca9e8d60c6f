"""Task scores from lm-eval, paired item by item with the baseline's."""
