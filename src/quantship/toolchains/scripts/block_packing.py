"""Packs rounded weights into the bytes of ggml's blocks, which ggml-common.h lays out."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from quantship.toolchains.scripts import block_formats
else:
    import block_formats

Array = NDArray[Any]


def pack(kind: block_formats.Format, rounded: block_formats.Rounded) -> Array:
    """The bytes of each row."""

    def by_block(tensor: block_formats.Tensor, count: int) -> Array:
        return np.asarray(tensor.T.contiguous().cpu().numpy().reshape(-1, count))

    groups, levels = kind.block // kind.group, by_block(rounded.levels, kind.block).astype(np.int16)
    codes = np.searchsorted(block_formats.NON_LINEAR, levels) if kind.is_non_linear else levels - kind.lowest
    scales, offsets = by_block(rounded.scales, groups), by_block(rounded.offsets, groups)
    if kind.scale_range:
        units = [_half(by_block(each, groups)[:, :1]) for each in (rounded.scale_units, rounded.offset_units)]
        fields = _super_block(kind.name, codes, scales.astype(np.int16), offsets.astype(np.int16), *units)
    elif kind.name == "Q8_0":
        fields = [_half(scales), levels]
    else:
        minimum = [_half(-offsets)] if kind.has_offset else []
        fifth_bits = [_bits(codes >> 4, 1, 1)] if kind.name.startswith("Q5") else []
        fields = [_half(scales), *minimum, *fifth_bits, _bits(codes, 4, 16)]
    return np.concatenate([field.astype(np.uint8) for field in fields], axis=1).reshape(rounded.levels.shape[1], -1)


def _super_block(
    name: str, codes: Array, scales: Array, offsets: Array, unit: Array, offset_unit: Array
) -> list[Array]:
    biased = scales + 32
    if name == "Q2_K":
        return [scales | offsets << 4, _bits(codes, 2, 32), unit, offset_unit]
    if name == "Q3_K":
        return [_bits(codes >> 2, 1, 32), _bits(codes, 2, 32), _bits(biased, 4, 8), _bits(biased >> 4, 2, 4), unit]
    if name == "Q6_K":
        return [_bits(codes, 4, 64), _bits(codes >> 4, 2, 32), scales, unit]
    if name == "IQ4_XS":
        return [unit, _bits(biased >> 4, 2, 1), _bits(biased, 4, 1), _bits(codes, 4, 16)]
    # Six bits each: the first four stand whole, and lend their top bits to the last four.
    firsts = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, offsets)]
    lasts = scales[:, 4:] & 15 | (offsets[:, 4:] & 15) << 4
    fifth_bits = [_bits(codes >> 4, 1, 32)] if name == "Q5_K" else []
    return [unit, offset_unit, *firsts, lasts, *fifth_bits, _bits(codes, 4, 32)]


def _bits(values: Array, width: int, stride: int) -> Array:
    """The low `width` bits of each value. A byte holds values that lie `stride` apart, the first in its low bits."""
    parts = (values.astype(np.uint8) & (1 << width) - 1).reshape(len(values), -1, 8 // width, stride)
    packed = parts[:, :, 0].copy()
    for index in range(1, 8 // width):
        packed |= parts[:, :, index] << index * width
    return packed.reshape(len(values), -1)


def _half(values: Array) -> Array:
    return np.ascontiguousarray(values, "<f2").view(np.uint8)
