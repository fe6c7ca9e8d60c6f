"""Joins the recipe and the command's options, and refuses what cannot work before any heavy step."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from quantship.errors import InputError
from quantship.manifest.model import Skipped
from quantship.recipe.load import DEFAULT_RECIPE, load_recipe
from quantship.recipe.model import DATASET_PREFIX, Recipe
from quantship.source.source import Source, resolve_source
from quantship.source.tensors import read_shapes
from quantship.toolchains.llama_cpp_source import require_checkout
from quantship.variant.gguf.types import obstacle, pinned_types
from quantship.variant.names import BASELINE, canonical_name


@dataclass(frozen=True)
class Selection:
    names: tuple[str, ...]
    are_defaults: bool
    """A variant that nobody asked for by name is skipped where it cannot be built; any other is an error."""
    skipped: tuple[Skipped, ...] = ()

    @property
    def quants(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name != BASELINE)

    def narrowed_to(self, known: Collection[str] | None, recipe: Recipe) -> "Selection":
        obstacles = {name: error for name in self.quants if (error := obstacle(name, recipe, known))}
        if obstacles and (not self.are_defaults or len(obstacles) == len(self.names)):
            raise next(iter(obstacles.values()))
        names = tuple(name for name in self.names if name not in obstacles)
        skipped = tuple(Skipped(name=name, reason=error.cause) for name, error in obstacles.items())
        return replace(self, names=names, skipped=self.skipped + skipped)


@dataclass(frozen=True)
class Request:
    source: Source
    recipe: Recipe
    variants: Selection


def make_request(
    source: str, recipe: str = DEFAULT_RECIPE, quants: Sequence[str] | None = None, calibration: str | None = None
) -> Request:
    settings = _with_options(load_recipe(recipe), quants, calibration)
    are_defaults = not quants and (recipe == DEFAULT_RECIPE or not settings.variants)
    names = tuple(dict.fromkeys(map(canonical_name, settings.variants or load_recipe().variants or ())))
    known = None if settings.llama_cpp.is_fork else pinned_types()
    selection = Selection(names, are_defaults).narrowed_to(known, settings)
    limits = {canonical_name(name): value for name, value in settings.gate.limits_by_variant.items()}
    Selection(tuple(limits), are_defaults=False).narrowed_to(known, Recipe())
    gate = settings.gate.model_copy(update={"limits_by_variant": limits})
    settings = settings.model_copy(update={"variants": names, "gate": gate})
    _require_files(settings)
    resolved = resolve_source(source, settings.source)
    if resolved.is_local:
        read_shapes(resolved)  # refuses a truncated file
    return Request(resolved, settings, selection)


def _with_options(recipe: Recipe, quants: Sequence[str] | None, calibration: str | None) -> Recipe:
    fields = dict(recipe)
    if quants:
        fields["variants"] = quants
    if calibration:
        origin = "dataset" if calibration.startswith(DATASET_PREFIX) else "file"
        fields["calibration"] = dict(recipe.calibration) | {"file": None, "dataset": None, origin: calibration}
    try:
        recipe = Recipe.model_validate(fields)
    except ValidationError as error:
        raise InputError("--quant names no type.", "Give one, such as Q4_K_M.") from error
    if recipe.gguf.imatrix != "compute" and (recipe.calibration.file or recipe.calibration.dataset):
        raise InputError(
            "The calibration text would go unused, since the recipe computes no importance matrix.",
            "Set gguf.imatrix to compute, or leave the text out.",
        )
    return recipe


def _require_files(recipe: Recipe) -> None:
    files = {
        "calibration text": recipe.calibration.file,
        "evaluation text": recipe.evaluation.file,
        "importance matrix": recipe.gguf.imatrix,
    }
    for purpose, path in files.items():
        if isinstance(path, Path) and not path.is_file():
            raise InputError(
                f"The {purpose} {path} is not a file.", "Check the path. One in a recipe starts at the recipe's folder."
            )
    if recipe.llama_cpp.path:
        require_checkout(recipe.llama_cpp.path)
