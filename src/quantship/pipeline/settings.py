"""Rejects a release's settings that contradict each other, or name a file that is missing."""

from pathlib import Path

from quantship.core.errors import InputError, Problems
from quantship.manifest.history import find_manifests
from quantship.manifest.local import read_manifest
from quantship.recipe.model import Recipe
from quantship.recipe.variants import BASELINE
from quantship.registry import FORMATS, STAGES


def check_settings(recipe: Recipe, problems: Problems) -> None:
    for require in (_require_files, _reject_untested_baseline, _reject_unused_calibration_text):
        with problems.collect():
            require(recipe)
    for stage in STAGES:
        with problems.collect():
            stage.check_recipe(recipe)


def _reject_untested_baseline(recipe: Recipe) -> None:
    if (reference := recipe.gate.reference) != BASELINE and BASELINE in (recipe.variants or ()):
        raise InputError(
            f"With gate.reference {reference}, the {BASELINE} file is never loaded, and so cannot be released.",
            f"Leave {BASELINE} out of the variants, or set gate.reference to {BASELINE} in the recipe.",
        )


def _reject_unused_calibration_text(recipe: Recipe) -> None:
    is_used = any(format.uses_calibration_text(recipe) for format in FORMATS)
    if not is_used and (recipe.calibration.file or recipe.calibration.dataset):
        raise InputError(
            "The calibration text would go unused, since the recipe computes no importance matrix.",
            "Set gguf.imatrix to `compute` in the recipe, or leave the calibration text out.",
        )


def _require_files(recipe: Recipe) -> None:
    for purpose, path in (("calibration", recipe.calibration.file), ("evaluation", recipe.evaluation.file)):
        if path and not path.is_file():
            raise InputError(
                f"The {purpose} text {path} is not a file.",
                "Check the path. In a recipe, a relative path starts at the recipe's folder.",
            )
    if isinstance(recipe.gate.previous, Path):
        for manifest in find_manifests(recipe.gate.previous):
            read_manifest(manifest)
    for format in FORMATS:
        format.check_recipe(recipe)
