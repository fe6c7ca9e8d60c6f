"""A GGUF's size, from the shapes of its source's tensors."""

import math
import re

from quantship.source.source import Source
from quantship.source.tensors import EMBEDDING, NOT_THE_LANGUAGE_MODEL, OUTPUT, Shapes, source_bits
from quantship.tuning.catalog import bits_of, types_for
from quantship.variant.gguf.types import QuantType

_KEPT_IN_F32 = re.compile(r"(^|\.)(wpe|gate|router|conv1d)\.weight$")
_METADATA_BYTES_PER_TOKEN = 36
_Q8_BITS = 8.5


def language_model(shapes: Shapes) -> Shapes:
    return {tensor: shape for tensor, shape in shapes.items() if not NOT_THE_LANGUAGE_MODEL.search(tensor)} or shapes


def metadata_bytes(source: Source) -> int:
    return _METADATA_BYTES_PER_TOKEN * int(source.text_config.get("vocab_size") or 0)


def shapes_from_file_size(source: Source) -> Shapes:
    parameters = 8 * source.weight_bytes // source_bits(source)
    return {"weights": (parameters // 256, 256)}


def stock_bits(kind: QuantType, shapes: Shapes, output_type: str | None) -> float:
    """Of all tensors together."""
    kind = kind.model_copy(update={"output": bits_of(output_type)}) if output_type else kind
    output = _output_in(shapes)

    def bits(tensor: str, shape: tuple[int, ...]) -> float:
        is_narrow = shape[-1] % 256 != 0
        if output.search(tensor):
            return max(kind.output, _Q8_BITS) if is_narrow else kind.output
        if kind.experts and ".experts." in tensor:
            return kind.experts
        return kind.narrow if is_narrow else kind.bits

    return sum(
        math.prod(shape) * (32 if _is_kept(name, shape) else bits(name, shape)) for name, shape in shapes.items()
    )


def least_tuned_bits(shapes: Shapes, output_type: str | None) -> float:
    """Of all tensors together."""
    output = _output_in(shapes)

    def bits(tensor: str, shape: tuple[int, ...]) -> float:
        floor = bits_of(output_type) if output_type and output.search(tensor) else 0
        return next((each for each in map(bits_of, types_for(shape[-1])) if each >= floor), floor)

    return sum(
        math.prod(shape) * (32 if _is_kept(name, shape) else bits(name, shape)) for name, shape in shapes.items()
    )


def _output_in(shapes: Shapes) -> re.Pattern[str]:
    return OUTPUT if any(map(OUTPUT.search, shapes)) else EMBEDDING


def _is_kept(tensor: str, shape: tuple[int, ...]) -> bool:
    return len(shape) < 2 or bool(_KEPT_IN_F32.search(tensor))
