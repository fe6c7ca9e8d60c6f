"""What a tuned variant will weigh, and whether its goal can be reached, before any weight is read."""

import math
from bisect import bisect_left
from dataclasses import replace

from quantship.errors import InputError
from quantship.fit.checkpoint import layout_of_size
from quantship.plan.gguf_size import language_model, least_tuned_bits, metadata_bytes, stock_bits
from quantship.recipe.model import Recipe
from quantship.source.source import Source
from quantship.source.tensors import Shapes
from quantship.tuning.goal import Bits, Fit, Size, Stock, goal_of
from quantship.tuning.reach import out_of_reach
from quantship.variant.gguf.types import pinned_types

# The header is only estimated. What is refused is surely too small, and what is offered can surely be made.
_HEADER_DOUBT = 0.75


def tuned_bits(variant: str, source: Source, shapes: Shapes, recipe: Recipe) -> float | None:
    """Of all tensors together. None where only a measurement can tell. Raises for a goal that is out of reach."""
    goal, shapes, header = goal_of(variant), language_model(shapes), metadata_bytes(source)
    weights, least = sum(map(math.prod, shapes.values())), least_tuned_bits(shapes, recipe.gguf.output_type)
    bits, doubt = None, 0.0
    if isinstance(goal, Stock) and (kind := pinned_types().get(goal.name)):
        bits = stock_bits(kind, shapes, recipe.gguf.output_type)
    elif isinstance(goal, Size):
        bits, doubt = 8 * (goal.bytes - header), 8 * _HEADER_DOUBT * header
    elif isinstance(goal, Bits):
        bits = goal.per_weight * weights
    elif isinstance(goal, Fit):
        bits = _most_that_fits(variant, goal, source, 16 * weights)
    if source.config.get("quantization_config"):  # its tensors are packed, and may stay as they are
        return None
    if bits is not None and bits + doubt < least:
        raise out_of_reach(variant, source.name, round(least / 8 + (1 + _HEADER_DOUBT) * header), least / weights)
    return None if bits is None else min(max(bits, least), 16 * weights)


def _most_that_fits(variant: str, goal: Fit, source: Source, most_bits: int) -> float | None:
    if source.context_tokens and goal.context_tokens > source.context_tokens:
        cause = f"The context of {variant} is beyond the {source.context_tokens:,} tokens of {source.name}."
        raise InputError(cause, f"Ask for @{source.context_tokens} or less.")
    if not (whole := layout_of_size(source, most_bits // 8)):
        return None

    def is_too_large(thousandths: int) -> bool:
        layers = (replace(layer, weights_bytes=layer.weights_bytes * thousandths // 1000) for layer in whole.layers)
        return not goal.holds(replace(whole, layers=tuple(layers)))

    # An embedding of its own stays on the host.
    config = source.text_config
    on_host = 0 if config.get("tie_word_embeddings", True) else whole.vocabulary * whole.width
    return (
        most_bits * bisect_left(range(1, 1001), True, key=is_too_large) / 1000 / max(0.5, 1 - 16 * on_host / most_bits)
    )
