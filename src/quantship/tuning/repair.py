"""Spends more bytes on a rejected variant, where they undo most damage."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace

from quantship.errors import UnsupportedError
from quantship.gate.source.transformers_run import RefusedError
from quantship.process import Job
from quantship.source.tensors import read_shapes, source_bits
from quantship.store.step import Step
from quantship.tuning import knapsack
from quantship.tuning.catalog import UNQUANTIZED, bits_of
from quantship.tuning.goal import Kld, Stock, goal_of
from quantship.tuning.layout import Chooser
from quantship.tuning.menu import data_bytes
from quantship.tuning.record import Method
from quantship.tuning.sensitivity import estimate_sensitivity, find_sensitivity
from quantship.tuning.tune import RECORD, file_in, method_of, words_for
from quantship.tuning.tuner import Tuner
from quantship.tuning.write import write_layout
from quantship.variant.gguf.artifact import Artifact, read_gguf
from quantship.variant.modelopt.formats import NVFP4_BITS
from quantship.variant.modelopt.layers import choose_layers
from quantship.variant.modelopt.names import fusion_of, is_linear, unit_of
from quantship.variant.names import FP8, NVFP4, is_tuned

_KEPT = "kept.txt"
_EXCLUDE = "The layers to leave unquantized can be named in modelopt.exclude."


@dataclass(frozen=True)
class Raised:
    types: dict[str, str]
    """The new ones, by the name of the tensor, or of the layer in a checkpoint."""
    file: Artifact | None = None
    method: Method | None = None


def may_grow(variant: str) -> bool:
    """A size that was asked for is not exceeded."""
    return not is_tuned(variant) or isinstance(goal_of(variant), Stock | Kld)


def raise_tensors(tuner: Tuner, rejected: Artifact, more_bytes: int) -> Raised:
    """No tensor gets fewer bits than it had."""
    variant, gguf = rejected.variant, read_gguf(rejected)

    def run(job: Job) -> dict[str, str]:
        before, sensitivity = tuner.menu.layout_of(gguf), find_sensitivity(tuner)
        options = {
            name: [before[name], *(kind for kind in kinds if bits_of(kind) > bits_of(before[name]))]
            for name, kinds in tuner.menu.options.items()
        }
        layout = Chooser(job, replace(tuner.menu, options=options), sensitivity).best_within(
            data_bytes(gguf) + more_bytes
        )
        words, mix = f"{words_for(variant)}-repaired", "" if is_tuned(variant) else variant
        file = write_layout(tuner, job, layout, variant, words, sensitivity.rounding, mix).files[0]
        (job.folder / RECORD).write_text(method_of(tuner, sensitivity, layout).model_dump_json(indent=2))
        return {file.path.name: file.sha256}

    inputs = {"rejected file": rejected.digest, "variant": variant, "allowance": more_bytes, **tuner.inputs}
    output = tuner.store.run(Step("repair", rejected.model, variant, inputs), run)
    file, method = file_in(output, tuner, variant), Method.model_validate_json(output.files[RECORD].path.read_bytes())
    tensors = read_gguf(file).tensors.values()
    return Raised({t.name: t.type_name for t in tensors if t.type_name != gguf.tensors[t.name].type_name}, file, method)


def spare_layers(tuner: Tuner, variant: str, more_bytes: int) -> Raised:
    """The layers of an NVFP4 or FP8 checkpoint to leave unquantized. Those that an engine joins go together."""
    source, kind = tuner.checkpoint.on_disk, FP8 if variant == FP8 else NVFP4
    shapes = read_shapes(source) or {}
    units = choose_layers(kind, source, shapes, tuner.recipe.modelopt).units
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for name in (name for name, shape in shapes.items() if is_linear(name, shape) and unit_of(name) in units):
        groups[fusion_of(unit_of(name))].append(name)

    def run(job: Job) -> None:
        cause, damage = "The damage of its layers cannot be estimated.", defaultdict[tuple[str, ...], float](float)
        try:
            sensitivity = estimate_sensitivity(tuner)
        except RefusedError as error:
            raise UnsupportedError(f"{cause} {error}", _EXCLUDE) from error
        for name, each in sensitivity.in_the_source.items():
            damage[_place(name)] += each
        harms = [sum(damage[place] for place in set(map(_place, names))) for names in groups.values()]
        if not any(harms):
            raise UnsupportedError(cause, _EXCLUDE)
        bytes_per_weight = (source_bits(source) - (8 if kind == FP8 else NVFP4_BITS)) / 8
        sizes = [bytes_per_weight * sum(math.prod(shapes[name]) for name in names) for names in groups.values()]
        options = [[(harm, 0, 0), (0, size, 1)] for harm, size in zip(harms, sizes, strict=True)]
        choice = knapsack.choose(job, options, [more_bytes, len(groups) - 1]) or [0] * len(groups)
        kept = (name for names, is_kept in zip(groups.values(), choice, strict=True) if is_kept for name in names)
        (job.folder / _KEPT).write_text("\n".join(dict.fromkeys(map(unit_of, kept))))

    inputs = {"layers": sorted(groups), "type": kind, "allowance": more_bytes, **tuner.inputs}
    output = tuner.store.run(Step("repair", tuner.bf16.model, f"{variant} layers", inputs), run)
    return Raised(dict.fromkeys(output.files[_KEPT].path.read_text().splitlines(), UNQUANTIZED))


def _place(name: str) -> tuple[str, ...]:
    """transformers renames some of a checkpoint's tensors, but keeps the layer's number and the last words."""
    unit = unit_of(name)
    return (*re.findall(r"\.(\d+)\.", unit)[:1], *unit.split(".")[-1 if unit.endswith(".experts") else -2 :])
