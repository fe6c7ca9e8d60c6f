"""Estimates a model's KV cache from its config."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_VALUE_BYTES = 2


def kv_bytes_per_token(config: Mapping[str, Any]) -> int | None:
    """In 16 bits. A sliding window counts as full attention, so this errs on the large side."""
    with suppress(KeyError, TypeError, ZeroDivisionError, AttributeError):
        return int(_VALUE_BYTES * _values_per_token(config))
    return None


def _values_per_token(config: Mapping[str, Any]) -> float:
    heads = config.get("num_attention_heads") or config["n_head"]
    head_size = config.get("head_dim") or (config.get("hidden_size") or config["n_embd"]) // heads
    if blocks := config.get("block_configs"):
        groups = (block["attention"].get("n_heads_in_group") for block in blocks if not block["attention"].get("no_op"))
        return float(sum(2 * head_size * heads // group for group in groups if group))
    if rank := config.get("kv_lora_rank"):
        return float(_attention_layers(config) * (rank + config.get("qk_rope_head_dim", 0)))
    return float(_attention_layers(config) * 2 * head_size * (config.get("num_key_value_heads") or heads))


def _attention_layers(config: Mapping[str, Any]) -> int:
    if pattern := config.get("hybrid_override_pattern"):
        return int(pattern.count("*"))
    if kinds := config.get("layer_types") or config.get("layers_block_type"):
        return sum("attention" in kind and "linear" not in kind for kind in kinds)
    return int(config.get("num_hidden_layers") or config["n_layer"])
