"""The KL divergence that each tensor adds in each type. It is found once for a model, and serves every size."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantship import progress
from quantship.errors import ToolError
from quantship.gate.source.transformers_run import CannotRunError, RefusedError, run_in_transformers
from quantship.store.step import Step
from quantship.tuning.catalog import UNQUANTIZED, YARDSTICK, bits_of, catalog
from quantship.tuning.direct import measure_by_role
from quantship.tuning.memory import Cut, cut_for
from quantship.tuning.menu import FLOATS
from quantship.tuning.tuner import Tuner
from quantship.tuning.write import Rounding, matrix_request
from quantship.units import format_memory
from quantship.variant.gguf.header import Tensor
from quantship.variant.modelopt.architecture import is_moe

_LEAST_SHARE_ESTIMATED = 0.5
_DAMAGE_PER_BIT = 4


@dataclass(frozen=True)
class Sensitivity:
    damage: Mapping[str, Mapping[str, float]]
    is_estimated: bool
    rounding: Rounding = field(default_factory=Rounding)
    in_the_source: Mapping[str, float] = field(default_factory=dict)
    """At 4 bits and without compensation, by the weight's name in transformers."""
    notes: tuple[str, ...] = ()

    def of(self, name: str, type_name: str) -> float:
        if type_name in FLOATS or not (own := self.damage.get(name)):
            return 0
        nearest = min(own, key=lambda known: (known != type_name, abs(bits_of(known) - bits_of(type_name))))
        return float(own[nearest] * _DAMAGE_PER_BIT ** (bits_of(nearest) - bits_of(type_name)))


def find_sensitivity(tuner: Tuner) -> Sensitivity:
    try:
        return estimate_sensitivity(tuner)
    except RefusedError as error:
        note = f"It has the layout alone, from a measurement of each kind of tensor. {error}"
        progress.note(note)
        damage = {name: _by_type(each) for name, each in measure_by_role(tuner, _matrices(tuner)).items()}
        return Sensitivity(damage, is_estimated=False, notes=(note,))


def estimate_sensitivity(tuner: Tuner) -> Sensitivity:
    """From gradients. Raises RefusedError for a model that gives none."""
    try:
        return _estimated(tuner, _matrices(tuner))
    except RefusedError:
        raise
    except CannotRunError as error:  # another run may succeed, so no lesser file is stored
        if isinstance(error.__cause__, ToolError):
            raise error.__cause__ from None
        raise ToolError(f"The tensors' sensitivity cannot be estimated: {error}", "Or lower tuning.memory.") from error


def _matrices(tuner: Tuner) -> list[Tensor]:
    tensors = (tuner.menu.baseline.tensors[name] for name in tuner.menu.options)
    return [tensor for tensor in tensors if tensor.type_name in FLOATS and not tensor.shape[0] % 32]


def _estimated(tuner: Tuner, tensors: list[Tensor]) -> Sensitivity:
    text, cut, compensates = tuner.calibration, _cut(tuner, tensors), tuner.recipe.tuning.rounding
    block, least = cut.block if compensates else 0, _LEAST_SHARE_ESTIMATED * _weights(tensors)
    request = {
        "matrices": list(map(matrix_request, tensors)),
        "hessian_block": block,
        "least_weights": least,
        "needs_bytes": cut.needs_bytes,
        "cache_bytes": cut.cache_bytes,
        "text": {"path": str(text.file.path), "chunk_tokens": text.chunk_tokens, "most_chunks": text.chunks},
    }
    inputs = {"baseline": tuner.bf16.digest, "calibration text": text.inputs, "Hessians' blocks": block, "method": 1}
    output, result = run_in_transformers(
        tuner.store,
        tuner.llama,
        tuner.checkpoint,
        tuner.recipe.source.allow_code,
        Step("sensitivity", tuner.bf16.model, "", inputs),
        "measure_sensitivity.py",
        request,
        needed_bytes=cut.needs_bytes,
    )
    found: dict[str, dict[str, Any]] = result["tensors"]
    known, rest = ([tensor for tensor in tensors if (tensor.name in found) == side] for side in (True, False))
    if _weights(known) < least:
        raise RefusedError("Most of its matrices are not used in transformers as the GGUF holds them.")
    # What calibration never ran is taken to be on the sensitive side.
    high = statistics.median_high(sorted(found[t.name]["plain"] / t.weights for t in known)[len(known) // 2 :])
    damage = {name: each["damage"] for name, each in found.items()} | {t.name: _by_type(high * t.weights) for t in rest}
    factors: dict[str, Path] = {name: file.path for name in found if (file := output.files.get(f"{name}.pt"))}
    in_the_source: dict[str, float] = {}
    for each in found.values():
        in_the_source[each["source_name"]] = in_the_source.get(each["source_name"], 0) + each["plain"]
    notes = [] if compensates else ["It has the layout alone, since the recipe turns tuning.rounding off."]
    if compensates and any(len(tensor.shape) > 2 for tensor in known):
        notes.append("Its experts have the layout alone: each sees too few tokens for a Hessian.")
    if rest:
        notes.append(f"The sensitivity of {len(rest)} of its matrices, such as {rest[0].name}, is assumed.")
    return Sensitivity(damage, True, Rounding(factors, cut.rounders), in_the_source, tuple(notes))


def _cut(tuner: Tuner, tensors: list[Tensor]) -> Cut:
    source, cap = tuner.checkpoint.source, tuner.recipe.tuning.memory
    if not tensors:
        raise RefusedError("None of its matrices has rows that are a multiple of 32.")
    # transformers maps safetensors, but it stacks experts, and so holds those in memory.
    loaded = source.weight_bytes if is_moe(source.text_config) else 0
    cut = cut_for({tensor.name: tensor.shape for tensor in tensors}, tuner.calibration.chunk_tokens, cap, loaded)
    if cut.needs_bytes > cap:
        raise RefusedError(f"Its gradients need a tuning.memory of {format_memory(1.1 * cut.needs_bytes)} or more.")
    return cut


def _weights(tensors: list[Tensor]) -> int:
    return sum(tensor.weights for tensor in tensors)


def _by_type(damage: float) -> dict[str, float]:
    types = catalog().types
    return {name: damage * kind.error / types[YARDSTICK].error for name, kind in types.items() if name != UNQUANTIZED}
