"""Estimates a model's KV cache from its config."""

from collections.abc import Mapping
from typing import Any

from quantship.fit.config import layers_of

_VALUE_BYTES = 2


def kv_bytes_per_token(config: Mapping[str, Any]) -> int | None:
    """In 16 bits. A sliding window counts as full attention, so this errs on the large side."""
    if not (layers := layers_of(config)):
        return None
    return _VALUE_BYTES * sum(each.key_width + each.value_width for layer in layers if (each := layer.attention))
