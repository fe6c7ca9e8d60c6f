"""Why a variant cannot be made, as far as the config and the file names tell."""

import functools
from collections.abc import Iterator

import yaml

from quantship.errors import InputError, UnsupportedError
from quantship.locations import CONFIGS
from quantship.recipe.model import Recipe
from quantship.source.source import Source
from quantship.target.machine import Machine
from quantship.text_files import read_text
from quantship.variant.modelopt.architecture import has_mamba, is_moe
from quantship.variant.modelopt.contents import QUANT_CONFIG
from quantship.variant.names import FP8

_PLATFORMS = ("linux-x86_64", "linux-aarch64", "darwin-arm64")
# They store (inputs, outputs), so the blocks of an export would not run along the rows that its readers expect.
_TRANSPOSED_LAYERS = ("gpt2", "gpt-sw3", "openai-gpt")
_TRANSPOSED_EXPERTS = ("gpt_oss", "llama4", "llama4_text")
_USE_GGUF = "Choose a GGUF variant, such as Q4_K_M."


def obstacle(variant: str, source: Source, recipe: Recipe, machine: Machine) -> InputError | None:
    """An UnsupportedError where the model or the machine is the cause; a plain InputError where the recipe is."""
    return next(_unsupported(variant, source, recipe, machine), None) or next(
        _contradictions(variant, source, recipe, machine), None
    )


@functools.cache
def native_model_types() -> frozenset[str]:
    return frozenset(yaml.safe_load(read_text(CONFIGS / "transformers-models.yaml")))


def _unsupported(variant: str, source: Source, recipe: Recipe, machine: Machine) -> Iterator[UnsupportedError]:
    kind = str(source.config.get("model_type"))
    if machine.platform not in _PLATFORMS:
        yield UnsupportedError(
            f"{variant} needs torch, which is not released for {machine.platform}.",
            "Run on Linux, or on Apple silicon.",
        )
    if source.text_config.get("quantization_config") or QUANT_CONFIG in source.files:
        yield UnsupportedError(
            f"{source.name} is quantized already.", "Give the BF16 checkpoint that it was made from."
        )
    if kind in (*_TRANSPOSED_LAYERS, *_TRANSPOSED_EXPERTS):
        part = "linear layers" if kind in _TRANSPOSED_LAYERS else "experts"
        yield UnsupportedError(
            f"{variant} cannot be made and checked for {kind} models, which store their {part} transposed.", _USE_GGUF
        )
    if source.config.get("is_encoder_decoder"):
        yield UnsupportedError(
            f"{variant} is calibrated for decoder-only models, and {kind} has an encoder.", _USE_GGUF
        )
    if not all(name.endswith(".safetensors") for name in source.weights):
        yield UnsupportedError(
            f"{variant} needs safetensors weights, and {source.name} has PyTorch pickles.",
            "Load it in transformers, write it with save_pretrained, and give that folder.",
        )
    # Other packages may know more.
    if kind not in native_model_types() and not recipe.modelopt.packages:
        if not source.config.get("auto_map"):
            yield UnsupportedError(
                f"ModelOpt runs a model in transformers, which has no language model of the type {kind}.",
                "Name a transformers that has in modelopt.packages.",
            )
        elif not recipe.source.allow_code:
            yield UnsupportedError(
                f"{variant} has to run {source.name}, and only the checkpoint's own Python files can.",
                "Read them, and set source.allow_code to true in the recipe.",
            )


def _contradictions(variant: str, source: Source, recipe: Recipe, machine: Machine) -> Iterator[InputError]:
    settings, config = recipe.modelopt, source.text_config
    if variant != FP8 and settings.method != "max" and not machine.gpus:
        yield InputError(
            f"The method {settings.method} needs an NVIDIA GPU, and this machine has none.",
            "Set modelopt.method to max, or run on a machine with a GPU.",
        )
    if settings.layers == "experts" and not is_moe(config):
        yield InputError(
            f"modelopt.layers is experts, and {source.name} has none.", "Set modelopt.layers to auto, mlp or all."
        )
    if settings.layers.startswith("mamba") and not has_mamba(config):
        yield InputError(
            f"modelopt.layers is {settings.layers}, and {source.name} has no Mamba layers.",
            "Set modelopt.layers to auto.",
        )
