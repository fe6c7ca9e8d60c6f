"""Decides, from a checkpoint's config and tensor shapes, whether ModelOpt can quantize it, and which layers."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import yaml

from quantship.core.errors import InputError, UnsupportedError, did_you_mean
from quantship.core.files import CONFIGS
from quantship.core.machine import LOCKED_PLATFORMS, Machine
from quantship.core.text_files import read_text
from quantship.formats.modelopt.calibration_text import count_loaded_bytes, may_extend, plan_writing
from quantship.formats.modelopt.experts import is_stack, is_transposed
from quantship.formats.modelopt.export import QUANT_CONFIG
from quantship.formats.tensor_names import experts_of, is_linear, is_output, is_tower
from quantship.recipe.model import ModelOptSettings, Preset, Recipe
from quantship.recipe.variants import FP8, is_checkpoint, is_tuned_nvfp4
from quantship.source.quantized import detect_scheme
from quantship.source.safetensors_file import BLOCK_WEIGHTS
from quantship.source.source import Source, has_mamba, is_moe
from quantship.source.tensors import Shapes, source_bits

# These model types store weights as (inputs, outputs), so quantization blocks would run along the wrong axis.
_TRANSPOSED_LAYERS = ("gpt2", "gpt-sw3", "openai-gpt")
# Why vLLM cannot load any ModelOpt export of these model types.
_NOT_IN_VLLM = {
    "gpt_oss": "its loader for gpt-oss does not read ModelOpt's experts or their scales",
    "dbrx": "it no longer supports DBRX",
    "jetmoe": "it has no implementation of JetMoE",
}
_LAYER_COPIES = 2  # transformers reads a layer's experts, and then stacks them
# Zamba2 runs one block at several depths. ModelOpt calibrates a copy for each depth, where vLLM has one set of scales,
# and vLLM's loader does not map the input scales of the block's adapters.
_SHARED_BLOCK = ".shared_transformer."
_USE_GGUF = "Choose a GGUF variant, such as Q4_K_M."
# The layers that vLLM fuses, by its name for the fused matrix.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
}
# Modules that vLLM looks up in the exclude list under another name than the checkpoint's, by model type.
_RENAMED_IN_VLLM = {
    "falcon_h1": (".self_attn.", "."),
    "granitemoehybrid": (".mamba.", ".mixer."),
    "minimax_m2": (".block_sparse_moe.", ".mlp."),
}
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


def find_obstacle(variant: str, source: Source, recipe: Recipe, machine: Machine) -> InputError | None:
    """Return the first reason why ModelOpt cannot make the variant, or None.

    The reason is an UnsupportedError for the model or the machine, and a plain InputError for the recipe.
    """
    unsupported = next(_find_unsupported(variant, source, recipe, machine), None)
    return unsupported or next(_find_recipe_conflicts(variant, source, recipe, machine), None)


def list_warnings(variant: str, source: Source, recipe: Recipe, machine: Machine) -> list[str]:
    """List the warnings to show before the download."""
    notes = []
    for architecture in map(str, source.config.get("architectures") or ()):
        if is_checkpoint(variant) and (version := removed_from_vllm().get(architecture)):
            notes.append(f"Only vLLM {version} or older can load the {variant} export: it has dropped {architecture}.")
    kind = variant.removesuffix("_GGUF")
    if (
        may_extend(kind, source, recipe, recipe.calibration.tokens)
        and not plan_writing(source, recipe, machine).batches
    ):
        notes.append(
            f"{source.name} is too large to write calibration text of its own on this machine. Unreached experts "
            "are calibrated on other experts' tokens: a long text with --calibration leaves fewer of them."
        )
    layers = source.text_config.get("num_hidden_layers")
    layer_bytes = count_loaded_bytes(source) / layers if isinstance(layers, int) and layers > 0 else 0
    if _LAYER_COPIES * layer_bytes > machine.memory_bytes:
        notes.append(
            f"A layer of {source.name} has about {layer_bytes / 1e9:,.1f} GB of weights, and this machine has only "
            f"{machine.memory_bytes / 1e9:,.1f} GB of main memory. ModelOpt is likely to run out: use a larger machine."
        )
    return notes


@functools.cache
def native_model_types() -> frozenset[str]:
    return frozenset(yaml.safe_load(read_text(CONFIGS / "transformers-models.yaml")))


@functools.cache
def removed_from_vllm() -> dict[str, str]:
    return dict(yaml.safe_load(read_text(CONFIGS / "vllm-removed-models.yaml")))


def count_kept_bits(source: Source) -> int:
    """Return the bits of each weight that an export leaves unquantized."""
    return 16 if detect_scheme(source) else source_bits(source)


def _find_unsupported(variant: str, source: Source, recipe: Recipe, machine: Machine) -> Iterator[UnsupportedError]:
    kind = str(source.config.get("model_type"))
    if source.is_gguf:
        yield UnsupportedError(f"{variant} needs a Hugging Face checkpoint, but {source.file} is a GGUF.", _USE_GGUF)
    if machine.platform not in LOCKED_PLATFORMS:
        yield UnsupportedError(
            f"{variant} needs torch, which is not released for {machine.platform}.",
            "Run on Linux, or on Apple silicon.",
        )
    if kind in _NOT_IN_VLLM:
        name = variant.removesuffix("_GGUF")
        yield UnsupportedError(f"vLLM cannot load an {name} export of a {kind} model: {_NOT_IN_VLLM[kind]}.", _USE_GGUF)
    if is_checkpoint(variant) and (missing := _find_missing_vllm_keys(source.text_config)):
        yield UnsupportedError(
            f"vLLM cannot load an {variant} export of {source.name}: it needs {' and '.join(missing)} in config.json, "
            "which transformers does not.",
            f"Add {json.dumps(missing)[1:-1]} to the source's config.json, or choose a GGUF variant.",
        )
    scheme = detect_scheme(source)
    if scheme == FP8 == variant:
        yield UnsupportedError(f"{source.name} is already quantized, to FP8.", "Choose NVFP4 or a GGUF variant.")
    if scheme != FP8 and (source.text_config.get("quantization_config") or QUANT_CONFIG in source.files):
        yield UnsupportedError(f"{source.name} is already quantized.", "Use the original BF16 or FP8 checkpoint.")
    if kind in _TRANSPOSED_LAYERS:
        yield UnsupportedError(
            f"{variant} is not supported for {kind} models, which store their linear layers transposed.", _USE_GGUF
        )
    if source.config.get("is_encoder_decoder"):
        yield UnsupportedError(f"{variant} supports only decoder-only models, and {kind} has an encoder.", _USE_GGUF)
    # modelopt.packages may install a transformers that knows more model types.
    if kind not in native_model_types() and not recipe.modelopt.packages:
        if not source.config.get("auto_map"):
            yield UnsupportedError(
                f"ModelOpt loads models with transformers, which has no language model of the type {kind}.",
                "Add a transformers version that supports it to modelopt.packages in the recipe.",
            )
        elif not recipe.source.allow_code:
            yield UnsupportedError(
                f"{variant} calibration has to run {source.name}, which needs the checkpoint's custom code.",
                "Review its .py files, then set source.allow_code to true in the recipe.",
            )


def _find_missing_vllm_keys(text_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that the config lacks and vLLM needs, with the values that transformers has built in.

    Published configs have them. A config that was created in transformers does not.
    """
    width = text_config.get("hidden_size")
    needed: dict[str, dict[str, Any]] = {
        "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
        "lfm2": {"conv_dim": width, "block_dim": width},
    }
    keys = needed.get(str(text_config.get("model_type")), {})
    return {key: value for key, value in keys.items() if text_config.get(key) is None}


def _find_recipe_conflicts(variant: str, source: Source, recipe: Recipe, machine: Machine) -> Iterator[InputError]:
    settings, config = recipe.modelopt, source.text_config
    takes_method = variant != FP8 and not is_tuned_nvfp4(variant)
    if takes_method and settings.method not in ("gptq", "max") and not machine.gpus:
        yield InputError(
            f"The method {settings.method} needs an NVIDIA GPU, and this machine has none.",
            "Remove modelopt.method from the recipe, or run on a machine with a GPU.",
        )
    # Every preset includes the experts. With modelopt.exclude, choose_layers checks again once tensor names are known.
    if takes_method and settings.method == "awq-clip" and is_moe(config) and not settings.exclude:
        yield _make_awq_clip_error(source)
    if settings.kv_cache == "fp8" and config.get("model_type") == "zamba2":
        yield InputError(
            f"modelopt.kv_cache is fp8, but vLLM loads no KV cache scales for the shared attention of {source.name}.",
            "Set modelopt.kv_cache to none in the recipe.",
        )
    if settings.layers == "experts" and not is_moe(config):
        yield InputError(
            f"modelopt.layers is experts, but {source.name} has no experts.",
            "Set modelopt.layers to auto, mlp or all in the recipe.",
        )
    if settings.layers.startswith("mamba") and not has_mamba(config):
        yield InputError(
            f"modelopt.layers is {settings.layers}, but {source.name} has no Mamba layers.",
            "Set modelopt.layers to auto in the recipe.",
        )


def get_fusion_group(module: str) -> str:
    """Return a name shared by all layers that an engine fuses into one matrix, such as q_proj/k_proj/v_proj."""
    parent, _, leaf = module.rpartition(".")
    return next((f"{parent}.{'/'.join(group)}" for group in _FUSED.values() if leaf in group), module)


def get_vllm_fused_name(module: str) -> str:
    """Return vLLM's name for the fused matrix that contains this layer, such as qkv_proj."""
    parent, _, leaf = module.rpartition(".")
    return next((f"{parent}.{name}" for name, group in _FUSED.items() if leaf in group), module)


def get_vllm_name(module: str, text_config: Mapping[str, Any]) -> str:
    """Return the name under which vLLM looks this module up in the exclude list."""
    kind, layers = str(text_config.get("model_type")), text_config.get("num_hidden_layers")
    if kind == "falcon_h1" and isinstance(layers, int):
        # Attention and Mamba run side by side, so vLLM numbers the Mamba layers on from the last attention layer.
        module = re.sub(r"\.layers\.(\d+)\.mamba\.", lambda match: f".{layers + int(match[1])}.mixer.", module)
    if kind == "zamba2":
        return _get_zamba2_name(module, text_config)
    renaming = _RENAMED_IN_VLLM.get(kind)
    return module.replace(*renaming) if renaming else module


def _get_zamba2_name(module: str, text_config: Mapping[str, Any]) -> str:
    """vLLM names all shared blocks `model`, and each layer by its number plus the count of hybrid layers."""
    if _SHARED_BLOCK in module:
        name = module.partition(_SHARED_BLOCK)[2].removeprefix("self_attn.")
        name = re.sub(r"^(linear_[qkv]_adapter)_list\.\d+", r"\1", name)
        name = re.sub(r"\.([01])$", lambda match: f".{'AB'[int(match[1])]}", name)
        return get_vllm_fused_name(f"model.{name}")
    if match := re.search(r"\blayers\.(\d+)\.(?:mamba_decoder\.)?(.*)", module):
        hybrids = list(text_config.get("layers_block_type") or ()).count("hybrid")
        return f"{hybrids + int(match[1])}.{match[2].replace('mamba.', 'mixer.')}"
    return module


def unit_of(tensor: str) -> str:
    """Return the module that is quantized as a whole or not at all: a linear layer, or a layer's routed experts."""
    return experts_of(tensor) or tensor.removesuffix(".weight")


@dataclass(frozen=True)
class Layers:
    preset: Preset
    units: frozenset[str]
    """The modules to quantize, by their names in the source."""
    tensors: frozenset[str]
    """The weights in those modules."""


def choose_layers(variant: str, source: Source, shapes: Shapes, settings: ModelOptSettings) -> Layers:
    linear = [
        name
        for name, shape in shapes.items()
        if is_linear(name, shape)
        and not (is_output(name) or is_tower(name, source.text_config) or _SHARED_BLOCK in name)
    ]
    widths = {name: shapes[name][-2 if is_transposed(name, shapes) else -1] for name in linear}
    ragged = [name for name, width in widths.items() if variant != FP8 and width % BLOCK_WEIGHTS]
    presets = _list_automatic_presets(variant, source) if settings.layers == "auto" else (settings.layers,)
    for preset in presets:
        units = {unit for unit in map(unit_of, linear) if re.search(_PRESETS[preset], unit)}
        if units := _drop_with_fused(units, ragged):
            break
    else:
        raise UnsupportedError(
            f"{source.name} has no layer that {variant} can quantize with the preset {preset}.",
            "Choose another variant." if preset == "all" else "Set modelopt.layers to auto in the recipe.",
        )
    units = _drop_with_fused(units, [name for pattern in settings.exclude for name in _match_pattern(pattern, shapes)])
    if not units:
        raise InputError(
            f"modelopt.exclude leaves no layer to quantize with the preset {preset}. "
            "Layers that an engine fuses (q/k/v, gate/up, "
            "a layer's experts) are excluded together.",
            "In the recipe, narrow the patterns in modelopt.exclude, or set modelopt.layers to all.",
        )
    if variant != FP8 and settings.method == "awq-clip" and any(map(experts_of, units)):
        raise _make_awq_clip_error(source)
    tensors = [name for name, shape in shapes.items() if is_linear(name, shape) and unit_of(name) in units]
    if unknown := [name for name in tensors if len(shapes[name]) == 3 and not is_stack(name, shapes[name])]:
        raise UnsupportedError(
            f"{variant} cannot be exported for vLLM: {unknown[0]} stacks its experts in an unknown layout.",
            _USE_GGUF,
        )
    return Layers(preset, frozenset(units), frozenset(tensors))


def _make_awq_clip_error(source: Source) -> InputError:
    return InputError(
        f"ModelOpt's awq-clip cannot quantize routed experts, but the recipe selects those of {source.name}.",
        "In the recipe, change modelopt.method, or set modelopt.layers to `all` and modelopt.exclude to `experts`.",
    )


def _list_automatic_presets(variant: str, source: Source) -> tuple[Preset, ...]:
    """List the layer presets to try, in order.

    NVFP4 avoids attention and Mamba layers, where it costs the most accuracy and saves the least space.
    """
    config = source.text_config
    if is_moe(config) and has_mamba(config):
        return ("mamba-moe-aggressive" if variant == FP8 else "mamba-moe-conservative", "all")
    if variant == FP8:
        return ("all",)
    return ("experts", "mlp", "all") if is_moe(config) else ("mlp", "all")


def _drop_with_fused(units: set[str], tensors: list[str]) -> set[str]:
    """Remove the tensors' modules, and all modules fused with them: a fused matrix has one precision."""
    dropped = {get_fusion_group(unit_of(name)) for name in tensors}
    return {unit for unit in units if get_fusion_group(unit) not in dropped}


def _match_pattern(pattern: str, shapes: Shapes) -> list[str]:
    # Always accept lm_head: exclude lists often name it, but a tied output has no tensor of its own.
    names = [*shapes, "lm_head.weight"]
    glob = f"*.{pattern.strip('.')}.*"
    if found := [name for name in names if fnmatchcase(f".{name}.", glob) or fnmatchcase(f".{unit_of(name)}.", glob)]:
        return found
    parts = {part for name in names for part in name.split(".")}
    example = next((name for name, shape in shapes.items() if is_linear(name, shape) and not is_output(name)), names[0])
    raise InputError(
        f"The pattern {pattern} in modelopt.exclude matches no tensor of the source.",
        f"{did_you_mean(pattern.strip('*.'), parts | set(map(unit_of, names)))}Tensor names look like {example}.",
    )
