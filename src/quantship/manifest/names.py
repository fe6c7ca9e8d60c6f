"""The files of a release folder that are no variant's."""

from quantship.manifest.model import MANIFEST_NAME

CARD_NAME = "README.md"
REPORT_NAME = "report.html"
RECIPE_NAME = "quantship-recipe.yaml"
SERVE_RECIPE_NAME = "vllm-recipe.yaml"
QUALITY_PLOT, SPEED_PLOT = "plots/size-against-kld.png", "plots/speed.png"
RENDERED = (CARD_NAME, REPORT_NAME, RECIPE_NAME, SERVE_RECIPE_NAME, QUALITY_PLOT, SPEED_PLOT, MANIFEST_NAME)
"""Made from the manifest, and made again when it changes."""
HELD_BACK = "rejected"
"""Beside the release folders: what a waiver would add to them."""
