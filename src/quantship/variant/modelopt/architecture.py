"""What a config says of a model's kind."""

from collections.abc import Mapping
from typing import Any

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_MAMBA_KEYS = ("ssm_state_size", "mamba_d_state", "mamba_num_heads", "mamba_n_heads")


def is_moe(text_config: Mapping[str, Any]) -> bool:
    # transformers writes its default expert count into the config of a dense NemotronH too.
    if pattern := text_config.get("hybrid_override_pattern"):
        return "E" in str(pattern)
    if text_config.get("model_type") == "nemotron_h" and (kinds := text_config.get("layers_block_type")):
        return "moe" in str(kinds)
    counts = (text_config.get(key) for key in _EXPERT_COUNTS)
    return any(count > 1 if isinstance(count, int) else bool(count) for count in counts)


def experts_per_layer(text_config: Mapping[str, Any]) -> int:
    if not is_moe(text_config):
        return 0
    values = (text_config.get(key) for key in _EXPERT_COUNTS)
    counts = (count for value in values for count in (value if isinstance(value, list) else [value]))
    return max((count for count in counts if isinstance(count, int)), default=0)


def has_mamba(text_config: Mapping[str, Any]) -> bool:
    return any(text_config.get(key) for key in _MAMBA_KEYS)
