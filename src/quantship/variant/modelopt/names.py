"""What a tensor is for, as its name in a checkpoint tells."""

import re
from collections.abc import Mapping
from typing import Any

_EMBEDDING = re.compile(r"embed(?!_out)|(^|\.)(wte|wpe)(\.|$)")
_OUTPUT = re.compile(r"(^|\.)(lm_head|embed_out)(\.|$)|^output(\.|$)")
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.|$)")
_TOWER = re.compile(r"vision|visual|audio|connector|projector|(^|\.)(mtp|nextn)")
_LAYER_NUMBER = re.compile(r"\.layers\.(\d+)\.")
_EXPERTS = re.compile(r"(.*\.experts)(\.|$)")
# By vLLM's name for the joined matrix.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
}


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.search(name))


def is_output(name: str) -> bool:
    return bool(_OUTPUT.search(name))


def is_tower(name: str, text_config: Mapping[str, Any]) -> bool:
    """Vision, audio and MTP: what stands beside the language model, and what calibration text never runs through."""
    number, layers = _LAYER_NUMBER.search(name), text_config.get("num_hidden_layers")
    # DeepSeek and GLM store the MTP head as one more layer.
    return bool(_TOWER.search(name) or (number and isinstance(layers, int) and int(number[1]) >= layers))


def experts_of(name: str) -> str | None:
    """The name of the layer's routed experts, if this is a part of them."""
    match = _EXPERTS.match(name)
    return match[1] if match else None


def is_linear(name: str, shape: tuple[int, ...]) -> bool:
    """The weight of a layer that an engine takes to be quantized, unless it is told otherwise."""
    if len(shape) == 3:
        return bool(experts_of(name))
    return len(shape) == 2 and name.endswith(".weight") and not (is_embedding(name) or _ROUTER.search(name))


def fusion_of(module: str) -> str:
    """One name for all the layers that an engine joins into one matrix."""
    parent, _, leaf = module.rpartition(".")
    return next((f"{parent}.{'/'.join(group)}" for group in _FUSED.values() if leaf in group), module)


def joined_name(module: str) -> str:
    """What vLLM calls the matrix that it joins from this layer and others."""
    parent, _, leaf = module.rpartition(".")
    return next((f"{parent}.{name}" for name, group in _FUSED.items() if leaf in group), module)


def unit_of(tensor: str) -> str:
    """The module that is quantized as a whole or not at all: a linear layer, or a layer's routed experts."""
    return experts_of(tensor) or tensor.removesuffix(".weight")
