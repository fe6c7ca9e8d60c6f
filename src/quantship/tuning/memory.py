"""How the work on one layer is cut to stay under tuning.memory."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from quantship.units import GIB, MIB
from quantship.variant.gguf.artifact import layer_and_role

Shape = tuple[int, ...]
"""As in a GGUF: the length of a row first."""
WIDEST_BLOCK = 4096  # a wider one needs more text than calibration has
_BLOCKS = (WIDEST_BLOCK, 2048, 1024, 512, 256, 128, 32)
_FIXED_BYTES = 3 * GIB // 2  # torch, a piece of the logits, and slabs of weights
_ROUNDER_BYTES = 900 * MIB
_BYTES_PER_ACTIVATION = 24
_FACTORIZING_COPIES = 6


@dataclass(frozen=True)
class Cut:
    block: int
    """The width of a Hessian's diagonal blocks."""
    cache_bytes: int
    """For weights that are kept widened, where the machine has it to spare."""
    needs_bytes: int
    rounders: int
    """How many processes may round at once."""


def cut_for(shapes: Mapping[str, Shape], tokens: int, cap: int, loaded_bytes: int = 0) -> Cut:
    """`needs_bytes` is above `cap` where even the smallest blocks do not fit."""
    layers: defaultdict[int | None, list[Shape]] = defaultdict(list)
    for name, shape in shapes.items():
        layers[layer_and_role(name)[0]].append(shape)
    ends, widest = layers.pop(None, []), max(shape[0] for shape in shapes.values())

    def needs(block: int) -> int:
        def of(layer: list[Shape]) -> int:
            return 4 * hessian_values(layer, block) + _BYTES_PER_ACTIVATION * tokens * sum(shape[1] for shape in layer)

        scratch = 4 * _FACTORIZING_COPIES * min(block, widest) ** 2 + 8 * hessian_values(ends, block)
        return _FIXED_BYTES + loaded_bytes + scratch + max(map(of, layers.values()), default=0)

    block = next((block for block in _BLOCKS if needs(block) <= cap), _BLOCKS[-1])
    widened = 4 * max(sum(shape[0] * shape[1] for shape in layer) for layer in (ends, *layers.values()))
    cache = max(0, min(widened, cap - needs(block)))
    rounder = _ROUNDER_BYTES + 6 * max(hessian_values([shape], block) for shape in shapes.values())
    return Cut(block, cache, needs(block), max(1, cap // rounder))


def hessian_values(shapes: Iterable[Shape], block: int) -> int:
    """Experts have none."""
    widths = (shape[0] for shape in shapes if len(shape) == 2)
    return sum(width * math.ceil(width / math.ceil(width / block)) for width in widths)
