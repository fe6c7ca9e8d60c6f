"""The names of llama.cpp's quantization types, and which of them a release can build."""

import functools
from collections.abc import Collection

import yaml

from quantship.errors import InputError, did_you_mean
from quantship.frozen import Frozen
from quantship.locations import CONFIGS
from quantship.recipe.model import Recipe
from quantship.text_files import read_text


class QuantType(Frozen):
    """configs/gguf-types.yaml explains the fields."""

    bits: float
    narrow: float
    output: float = 6.5625
    experts: float | None = None
    needs_imatrix: bool = False


@functools.cache
def pinned_types() -> dict[str, QuantType]:
    table = yaml.safe_load(read_text(CONFIGS / "gguf-types.yaml"))
    return {name: QuantType.model_validate(fields) for name, fields in table.items()}


def largest_first(names: Collection[str]) -> list[str]:
    """A fork's own types come last."""
    return sorted(names, key=lambda name: -kind.bits if (kind := pinned_types().get(name)) else 0)


def obstacle(name: str, recipe: Recipe, known: Collection[str] | None) -> InputError | None:
    """Why this type cannot be built. `known` is None for a fork that has not been asked yet."""
    if known is not None and name not in known:
        return InputError(
            f"llama.cpp has no quantization type {name}.", f"{did_you_mean(name, known)}It has: {', '.join(known)}."
        )
    if recipe.gguf.imatrix == "none" and name in pinned_types() and pinned_types()[name].needs_imatrix:
        return InputError(
            f"{name} needs an importance matrix, and the recipe has none.",
            "Set gguf.imatrix to compute, or choose another type.",
        )
    return None
