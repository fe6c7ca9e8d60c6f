"""The recipe's `tuning` and `repair` sections. Each key is documented here, and in docs/tuning.md."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from quantship.frozen import Frozen
from quantship.units import GIB, parse_bytes

_LEAST_MEMORY = 2 * GIB


def _bytes(value: object) -> object:
    if isinstance(value, str) and not (value := parse_bytes(value)):
        raise ValueError("write it with its unit, as 16GiB")
    return value


def _enough(memory: int) -> int:
    if memory < _LEAST_MEMORY:
        raise ValueError("give 2GiB or more, with the unit")
    return memory


def _share(value: object) -> object:
    match = re.fullmatch(r" *(\d+(?:\.\d+)?) *% *", value) if isinstance(value, str) else None
    return float(match[1]) / 100 if match else value


class TuningSettings(Frozen):
    rounding: bool = True
    """Whether rounding errors are compensated. Without it, the layout is used alone."""
    memory: Annotated[int, BeforeValidator(_bytes), AfterValidator(_enough)] = 8 * GIB
    """The cap on the working memory of the estimate and of the rounding."""
    max_slowdown: Annotated[float, BeforeValidator(_share), Field(ge=0, lt=1)] | None = 0.1
    """The share of the stock file's decode speed on a CPU that a layout may be expected to lose."""


class RepairSettings(Frozen):
    tries: Annotated[int, Field(ge=0, le=10)] = 0
    """How often a variant that is rejected with blame `quantization` is built again."""
    size_allowance: Annotated[float, BeforeValidator(_share), Field(gt=0, le=3)] = 0.1
    """The share by which the last try may be larger than the rejected variant."""
