"""Estimates how much KL divergence ("damage") each tensor adds in each type. One estimate serves all tuning goals."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from quantship.core import progress
from quantship.core.errors import ToolError
from quantship.core.process import Job
from quantship.core.step import Step
from quantship.core.units import GIB, MIB, format_memory
from quantship.formats.gguf.logits import measure_fidelity
from quantship.formats.gguf.tune.choices import (
    FLOATS,
    REFERENCE_TYPE,
    UNQUANTIZED,
    bits_of,
    find_nearest_type,
    load_catalog,
)
from quantship.formats.gguf.tune.tuner import Rounding, Tuner, describe_matrix, write_layout
from quantship.source.gguf_header import Tensor, layer_and_role
from quantship.source.source import is_moe
from quantship.source.transformers_run import CannotRunError, RefusedError, count_loaded_bytes, run_in_transformers

Shape = tuple[int, ...]
"""A tensor's shape in GGUF order, with the row length first."""
WIDEST_BLOCK = 4096  # a wider Hessian block needs more text than calibration has
_BLOCKS = (WIDEST_BLOCK, 2048, 1024, 512, 256, 128, 32)
_FIXED_BYTES = 3 * GIB // 2  # for torch itself, one chunk of logits, and slices of weights
_ROUNDER_BYTES = 900 * MIB
_BYTES_PER_ACTIVATION = 24
_FACTORIZING_COPIES = 6
_LEAST_SHARE_ESTIMATED = 0.5
_DAMAGE_PER_BIT = 4
_SCRIPT = "formats/gguf/tune/scripts/measure_sensitivity.py"
_RESULT = "damage.json"
_CHUNKS = 4
_RAISED = "Q8_0"
_OUTER_LAYERS = 8  # the first and the last eighth of the layers are measured separately from the middle
_LEAST_GAIN = 0.2  # relative to the model's mean damage per weight; smaller measurements are noise


@dataclass(frozen=True)
class MemoryPlan:
    """Settings that keep sensitivity estimation and GPTQ rounding within the recipe's tuning.memory."""

    block: int
    """The width of a Hessian's diagonal blocks."""
    cache_bytes: int
    """Memory for caching weights in the compute dtype, used only if it is free."""
    needs_bytes: int
    rounders: int
    """The number of processes that may run GPTQ rounding at once."""


def plan_memory(shapes: Mapping[str, Shape], tokens: int, cap: int, loaded_bytes: int = 0) -> MemoryPlan:
    """Choose the widest Hessian blocks that fit in `cap` bytes. If none fits, the result's `needs_bytes` exceeds it."""
    layers: defaultdict[int | None, list[Shape]] = defaultdict(list)
    for name, shape in shapes.items():
        layers[layer_and_role(name)[0]].append(shape)
    ends, widest = layers.pop(None, []), max(shape[0] for shape in shapes.values())

    def layer_bytes(layer: list[Shape], block: int) -> int:
        activations = tokens * sum(shape[1] for shape in layer)
        return 4 * count_hessian_values(layer, block) + _BYTES_PER_ACTIVATION * activations

    def needs(block: int) -> int:
        scratch = 4 * _FACTORIZING_COPIES * min(block, widest) ** 2 + 8 * count_hessian_values(ends, block)
        largest_layer = max((layer_bytes(layer, block) for layer in layers.values()), default=0)
        return _FIXED_BYTES + loaded_bytes + scratch + largest_layer

    block = next((block for block in _BLOCKS if needs(block) <= cap), _BLOCKS[-1])
    widened = 4 * max(sum(shape[0] * shape[1] for shape in layer) for layer in (ends, *layers.values()))
    cache = max(0, min(widened, cap - needs(block)))
    rounder = _ROUNDER_BYTES + 6 * max(count_hessian_values([shape], block) for shape in shapes.values())
    return MemoryPlan(block, cache, needs(block), max(1, cap // rounder))


def count_hessian_values(shapes: Iterable[Shape], block: int) -> int:
    """Count the values in the block-diagonal Hessians of these matrices. Experts have no Hessian."""
    widths = (shape[0] for shape in shapes if len(shape) == 2)
    return sum(width * math.ceil(width / math.ceil(width / block)) for width in widths)


@dataclass(frozen=True)
class Sensitivity:
    damage: Mapping[str, Mapping[str, float]]
    """The added KL divergence, by tensor name and then by type."""
    is_estimated: bool
    rounding: Rounding = field(default_factory=Rounding)
    by_source_name: Mapping[str, float] = field(default_factory=dict)
    """The KL divergence that each weight tensor adds in round-to-nearest Q4_0, by its name in transformers."""
    notes: tuple[str, ...] = ()

    def of(self, name: str, type_name: str) -> float:
        if type_name in FLOATS or not (own := self.damage.get(name)):
            return 0
        nearest = find_nearest_type(type_name, own)
        return float(own[nearest] * _DAMAGE_PER_BIT ** (bits_of(nearest) - bits_of(type_name)))


def find_sensitivity(tuner: Tuner) -> Sensitivity:
    try:
        return estimate_sensitivity(tuner)
    except RefusedError as error:
        note = (
            "Tensor types were chosen by measuring each kind of tensor in llama.cpp, "
            f"and GPTQ rounding was not used. {error}"
        )
        progress.note(note)
        damage = {name: _scale_to_all_types(each) for name, each in _measure_by_role(tuner).items()}
        return Sensitivity(damage, is_estimated=False, notes=(note,))


def _list_matrices(tuner: Tuner) -> list[Tensor]:
    tensors = (tuner.choices.baseline.tensors[name] for name in tuner.choices.options)
    return [tensor for tensor in tensors if tensor.type_name in FLOATS and not tensor.shape[0] % 32]


def estimate_sensitivity(tuner: Tuner) -> Sensitivity:
    """Estimate each tensor's sensitivity from gradients. Raise RefusedError if that is not possible for this model."""
    tensors = _list_matrices(tuner)
    text, plan, compensates = tuner.calibration, _plan_memory_or_refuse(tuner, tensors), tuner.recipe.tuning.rounding
    block, least = plan.block if compensates else 0, _LEAST_SHARE_ESTIMATED * _count_weights(tensors)
    request = {
        "matrices": list(map(describe_matrix, tensors)),
        "hessian_block": block,
        "least_weights": least,
        "needs_bytes": plan.needs_bytes,
        "cache_bytes": plan.cache_bytes,
        "text": {"path": str(text.file.path), "chunk_tokens": text.chunk_tokens, "most_chunks": text.chunks},
    }
    inputs = {"baseline": tuner.bf16.digest, "calibration text": text.inputs, "Hessians' blocks": block, "method": 1}
    step = Step("sensitivity", tuner.bf16.model, "", inputs)
    allow_code, needs = tuner.recipe.source.allow_code, plan.needs_bytes
    try:
        output, result = run_in_transformers(
            tuner.store, tuner.llama, tuner.checkpoint, allow_code, step, _SCRIPT, request, needed_bytes=needs
        )
    except RefusedError:
        raise
    except CannotRunError as error:  # a retry may succeed, so do not fall back and store a worse file
        if isinstance(error.__cause__, ToolError):
            raise error.__cause__ from None
        cause = f"Cannot estimate the tensors' sensitivity: {error}"
        raise ToolError(cause, "If memory ran out, lower tuning.memory in the recipe.") from error
    found: dict[str, dict[str, Any]] = result["tensors"]
    known = [tensor for tensor in tensors if tensor.name in found]
    rest = [tensor for tensor in tensors if tensor.name not in found]
    if _count_weights(known) < least:
        raise RefusedError("Most of the GGUF's matrices could not be matched to weights that transformers uses.")
    # Assume that matrices without an estimate are sensitive: give them the upper quartile of the damage per weight.
    high = statistics.median_high(sorted(found[t.name]["plain"] / t.weights for t in known)[len(known) // 2 :])
    damage = {name: each["damage"] for name, each in found.items()}
    damage |= {tensor.name: _scale_to_all_types(high * tensor.weights) for tensor in rest}
    factors = {name: file.path for name in found if (file := output.files.get(f"{name}.pt"))}
    by_source_name: dict[str, float] = {}
    for each in found.values():
        by_source_name[each["source_name"]] = by_source_name.get(each["source_name"], 0) + each["plain"]
    notes = []
    if not compensates:
        notes.append("GPTQ rounding was not used, because the recipe turns tuning.rounding off.")
    elif any(len(tensor.shape) > 2 for tensor in known):
        notes.append("GPTQ rounding was not used for the experts: each sees too few tokens for a Hessian.")
    if rest:
        notes.append(
            f"Sensitivity was assumed, not estimated, for {len(rest)} of the matrices, such as {rest[0].name}."
        )
    return Sensitivity(damage, True, Rounding(factors, plan.rounders), by_source_name, tuple(notes))


def _plan_memory_or_refuse(tuner: Tuner, tensors: list[Tensor]) -> MemoryPlan:
    source, cap = tuner.checkpoint.source, tuner.recipe.tuning.memory
    if not tensors:
        raise RefusedError("No matrix has a row length that is a multiple of 32.")
    # transformers memory-maps safetensors, but stacking the experts loads them into memory.
    loaded = count_loaded_bytes(tuner.checkpoint) if is_moe(source.text_config) else 0
    plan = plan_memory({tensor.name: tensor.shape for tensor in tensors}, tuner.calibration.chunk_tokens, cap, loaded)
    if plan.needs_bytes > cap:
        raise RefusedError(
            "Estimating each tensor's sensitivity needs a tuning.memory of "
            f"{format_memory(1.1 * plan.needs_bytes)} or more in the recipe."
        )
    return plan


def _count_weights(tensors: list[Tensor]) -> int:
    return sum(tensor.weights for tensor in tensors)


def _scale_to_all_types(damage: float) -> dict[str, float]:
    types = load_catalog().types
    return {
        name: damage * kind.error / types[REFERENCE_TYPE].error for name, kind in types.items() if name != UNQUANTIZED
    }


def _measure_by_role(tuner: Tuner) -> dict[str, float]:
    """Measure in llama.cpp the KL divergence that each kind of tensor, such as ffn_down, adds in Q4_0.

    Each kind's total is then split among its tensors by size and layer depth.
    """
    weights = {tensor.name: tensor.weights for tensor in _list_matrices(tuner)}
    depths = {name: depth for name in weights if (depth := layer_and_role(name)[0]) is not None}
    count = max(depths.values(), default=0) + 1
    roles, places = defaultdict(list), defaultdict(list)
    for name in weights:
        roles[layer_and_role(name)[1]].append(name)
    for name, depth in depths.items():
        places[(depth >= count / _OUTER_LAYERS) + (count - 1 - depth < count / _OUTER_LAYERS)].append(name)
    calibration, is_whole = tuner.calibration, tuner.corpus.evaluation.is_scored_whole
    text = replace(calibration, chunks=min(calibration.chunks, _CHUNKS), is_scored_whole=is_whole)

    def run(job: Job) -> None:
        def kld(raised: Collection[str]) -> float:
            types = {name: _RAISED if name in raised else REFERENCE_TYPE for name in weights}
            file = write_layout(tuner, job, {**tuner.choices.largest, **types}, "sensitivity", "sample", Rounding())
            fidelity = measure_fidelity(tuner.store, tuner.llama, file, tuner.reference(text))
            file.path.unlink()
            return fidelity.kld

        def per_weight(names: list[str]) -> float:
            return max((whole - kld(names)) / sum(weights[name] for name in names), _LEAST_GAIN * usual)

        whole = kld(())
        usual = max(whole, 1e-9) / max(1, sum(weights.values()))
        depth_factors = dict.fromkeys(weights, usual)
        for names in places.values():
            depth_factors |= dict.fromkeys(names, per_weight(names))
        damage: dict[str, float] = {}
        for names in roles.values():
            total = per_weight(names) * sum(weights[name] for name in names)
            parts = {name: weights[name] * depth_factors[name] for name in names}
            damage |= {name: total * part / sum(parts.values()) for name, part in parts.items()}
        (job.folder / _RESULT).write_text(json.dumps(damage))

    inputs = {name: tuner.inputs[name] for name in ("baseline", "importance matrix", "engine", "method")}
    step = Step("sensitivity", tuner.bf16.model, "by role", {**inputs, "calibration text": text.inputs})
    return dict(json.loads(tuner.store.run(step, run).files[_RESULT].path.read_bytes()))
