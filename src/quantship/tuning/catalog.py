"""configs/tuning.yaml: the types that a layout chooses from, and the stock mixes that it is held against."""

import functools

import yaml

from quantship.frozen import Frozen
from quantship.locations import CONFIGS
from quantship.text_files import read_text
from quantship.variant.gguf.header import TENSOR_TYPES

UNQUANTIZED = "BF16"
YARDSTICK = "Q4_0"


class Kind(Frozen):
    error: float
    decode: float
    mix: str | None = None


class Catalog(Frozen):
    types: dict[str, Kind]
    stock: tuple[str, ...]


@functools.cache
def catalog() -> Catalog:
    return Catalog.model_validate(yaml.safe_load(read_text(CONFIGS / "tuning.yaml")))


def bits_of(type_name: str) -> float:
    return 8 * TENSOR_TYPES[type_name].block_bytes / TENSOR_TYPES[type_name].block_weights


def types_for(width: int) -> list[str]:
    """Those whose blocks fill a row, the smallest first. llama-quantize would swap any other without a word."""
    return sorted((name for name in catalog().types if not width % TENSOR_TYPES[name].block_weights), key=bits_of)
