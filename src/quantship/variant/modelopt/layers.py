"""Chooses the layers to quantize: a preset, less the recipe's exclusions."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from quantship.errors import InputError, UnsupportedError, did_you_mean
from quantship.recipe.modelopt import ModelOptSettings, Preset
from quantship.source.source import Source
from quantship.source.tensors import Shapes
from quantship.variant.modelopt.architecture import has_mamba, is_moe
from quantship.variant.modelopt.formats import BLOCK_WEIGHTS
from quantship.variant.modelopt.names import experts_of, fusion_of, is_linear, is_output, is_tower, unit_of
from quantship.variant.names import FP8

_MLP = r"\.(mlp|feed_forward|ffn|block_sparse_moe|moe|experts|shared_\w+)(\.|$)|\.((gate|up|down)_proj|fc[12])$"
_ATTENTION_OR_LATENT = r"\.([qkvo]_proj|fc[12]_latent_proj)$"
_MAMBA = r"\.(mixer|mamba)\.(in|out|x|dt)_proj$"
_PRESETS: dict[Preset, str] = {
    "all": "",
    "mlp": _MLP,
    "experts": r"\.experts$",
    "mamba-moe-aggressive": rf"^(?!.*{_ATTENTION_OR_LATENT})",
    "mamba-moe-conservative": rf"^(?!.*({_ATTENTION_OR_LATENT}|{_MAMBA}))",
}


@dataclass(frozen=True)
class Layers:
    preset: Preset
    units: frozenset[str]
    """By their names in the source."""


def choose_layers(variant: str, source: Source, shapes: Shapes, settings: ModelOptSettings) -> Layers:
    linear = [
        name
        for name, shape in shapes.items()
        if is_linear(name, shape) and not is_output(name) and not is_tower(name, source.text_config)
    ]
    ragged = [name for name in linear if variant != FP8 and shapes[name][-1] % BLOCK_WEIGHTS]
    presets = _automatic_presets(variant, source) if settings.layers == "auto" else (settings.layers,)
    for preset in presets:
        units = {unit for unit in map(unit_of, linear) if re.search(_PRESETS[preset], unit)}
        if units := _without(units, ragged):
            break
    else:
        raise UnsupportedError(
            f"{source.name} has no layer that {variant} can take under the preset {preset}.",
            "Choose another variant." if preset == "all" else "Set modelopt.layers to auto.",
        )
    units = _without(units, [name for pattern in settings.exclude for name in _matches(pattern, shapes)])
    if not units:
        raise InputError(
            f"modelopt.exclude leaves no layer of the preset {preset}. Layers that an engine joins (q/k/v, gate/up, "
            "a layer's experts) are excluded together.",
            "Narrow the patterns, or set modelopt.layers to all.",
        )
    if variant != FP8 and settings.method == "awq-clip" and any(map(experts_of, units)):
        raise awq_clip_on_experts(source)
    return Layers(preset, frozenset(units))


def awq_clip_on_experts(source: Source) -> InputError:
    return InputError(
        f"ModelOpt's awq-clip passes over routed experts, and the recipe quantizes those of {source.name}.",
        "Choose another modelopt.method, or set modelopt.layers to all and modelopt.exclude to experts.",
    )


def _automatic_presets(variant: str, source: Source) -> tuple[Preset, ...]:
    """The first that finds a layer is taken. Four bits harm attention and Mamba most, where they save least."""
    config = source.text_config
    if is_moe(config) and has_mamba(config):
        return ("mamba-moe-aggressive" if variant == FP8 else "mamba-moe-conservative", "all")
    if variant == FP8:
        return ("all",)
    return ("experts", "mlp", "all") if is_moe(config) else ("mlp", "all")


def _without(units: set[str], tensors: list[str]) -> set[str]:
    """A matrix that an engine joins from several layers has one precision."""
    dropped = {fusion_of(unit_of(name)) for name in tensors}
    return {unit for unit in units if fusion_of(unit) not in dropped}


def _matches(pattern: str, shapes: Shapes) -> list[str]:
    # A tied output has no tensor of its own, and is a usual entry in such lists.
    names = [*shapes, "lm_head.weight"]
    if found := [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")]:
        return found
    parts = {part for name in names for part in name.split(".")}
    example = next((name for name, shape in shapes.items() if is_linear(name, shape) and not is_output(name)), names[0])
    raise InputError(
        f"The pattern {pattern} in modelopt.exclude matches no tensor of the source.",
        f"{did_you_mean(pattern.strip('*.'), parts | set(map(unit_of, names)))}Its names look like {example}.",
    )
