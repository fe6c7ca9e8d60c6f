"""The files of a release folder that are no variant's."""

CARD_NAME = "README.md"
REPORT_NAME = "report.html"
RECIPE_NAME = "quantship-recipe.yaml"
SERVE_RECIPE_NAME = "vllm-recipe.yaml"
QUALITY_PLOT, SPEED_PLOT = "plots/size-against-kld.png", "plots/speed.png"
HELD_BACK = "rejected"
"""Beside the release folders: what a waiver would add to them."""
