"""llama.cpp's block formats, as grids to round to. In all of them a weight is `scale * level - offset`.

Tensors here have the rows last, so that one column of many rows is contiguous.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from quantship.formats.tuning.scripts.gptq import Rounded, reciprocal

Tensor = Any
SUPER_BLOCK = 256
NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
CANDIDATES = 16
_LARGEST_HALF = 65504
Array = NDArray[Any]


@dataclass(frozen=True)
class Format:
    name: str
    group: int
    """How many weights share a scale."""
    lowest: int
    highest: int
    has_offset: bool = False
    scale_range: tuple[int, int] | None = None
    """For K-quants: the integer range of a group's scale and offset, in units that the super-block stores."""
    has_fine_scales: bool = True

    @property
    def block(self) -> int:
        return SUPER_BLOCK if self.scale_range else self.group

    @property
    def is_non_linear(self) -> bool:
        return self.name.startswith("IQ4")

    def to_nearest_level(self, values: Tensor) -> None:
        values.clamp_(self.lowest, self.highest)
        if self.is_non_linear:
            torch.take(_nearest_by_halves(values.device), values.sub_(self.lowest).mul_(2).long(), out=values)
        else:
            values.round_()

    def units(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        groups = weights.reshape(-1, self.block // self.group, self.group, weights.shape[-1])
        if not self.scale_range:
            return (torch.ones_like(groups[:, 0, 0]),) * 2
        low, high = groups.amin(2).clamp(max=0), groups.amax(2)
        spans = (high - low) / self.highest if self.has_offset else torch.maximum(high, -low) / -self.lowest
        scale, offset = (as_half(each.amax(1) / self.scale_range[1]) for each in (spans, -low))
        return scale.repeat_interleave(groups.shape[1], 0), offset.repeat_interleave(groups.shape[1], 0)

    def candidates(self, weights: Tensor, scale_unit: Tensor, offset_unit: Tensor) -> tuple[Tensor, Tensor]:
        low, high = weights.amin(0), weights.amax(0)
        reaches, phases = _candidate_grids(self, weights.device)
        if not self.has_offset:
            scales = self.stored(torch.where(high > -low, high, low) / reaches, scale_unit)
            return scales, torch.zeros_like(scales)
        low = low.clamp(max=0) if self.scale_range else low
        scales = self.stored((high - low) / reaches, scale_unit)
        return scales, self.stored(scales * scale_unit * (self.highest / 2 + phases) - (high + low) / 2, offset_unit)

    def stored(self, values: Tensor, unit: Tensor) -> Tensor:
        return (values * reciprocal(unit)).round_().clamp_(*self.scale_range) if self.scale_range else as_half(values)


FORMATS = {
    each.name: each
    for each in (
        Format("Q2_K", 16, 0, 3, has_offset=True, scale_range=(0, 15)),
        Format("Q3_K", 16, -4, 3, scale_range=(-32, 31)),
        Format("IQ4_XS", 32, -127, 113, scale_range=(-32, 31)),
        Format("IQ4_NL", 32, -127, 113),
        Format("Q4_0", 32, -8, 7),
        Format("Q4_K", 32, 0, 15, has_offset=True, scale_range=(0, 63)),
        Format("Q4_1", 32, 0, 15, has_offset=True),
        Format("Q5_0", 32, -16, 15),
        Format("Q5_K", 32, 0, 31, has_offset=True, scale_range=(0, 63)),
        Format("Q5_1", 32, 0, 31, has_offset=True),
        Format("Q6_K", 16, -32, 31, scale_range=(-128, 127)),
        Format("Q8_0", 32, -127, 127),
    )
}


def as_half(values: Tensor) -> Tensor:
    return values.clamp(-_LARGEST_HALF, _LARGEST_HALF).half().float()


@functools.cache
def _nearest_by_halves(device: Any) -> Tensor:
    """Build a table of the nearest non-linear level per half step. All midpoints of levels are multiples of 0.5."""
    levels = torch.tensor(NON_LINEAR, dtype=torch.float32, device=device)
    values = torch.arange(NON_LINEAR[0], NON_LINEAR[-1] + 0.5, 0.5, device=device) + 0.25
    return levels[(values[:, None] - levels).abs().argmin(1)]


@functools.cache
def _candidate_grids(kind: Format, device: Any) -> tuple[Tensor, Tensor]:
    """Return each candidate's number of levels to span, and its grid shift as a fraction of a level.

    Candidates are far enough apart for their rounding errors to differ, so the best is well below the average.
    """
    if kind.has_offset:
        step = min(0.5, 0.2 * kind.highest**0.5)
        shifts = (-0.75, -0.25, 0.25, 0.75)
        trials = [(kind.highest + 0.9 - step * count, step * shift) for count in range(4) for shift in shifts]
    else:
        spacing = 16 if kind.is_non_linear else 1
        step = min(0.7, 0.07 * (-kind.lowest / spacing) ** 0.7)
        beyond = [spacing * (0.9 - step * count) for count in range(CANDIDATES // 2)]
        trials = [(reach, 0) for more in beyond for reach in (kind.lowest - more, kind.highest + more)]
    reaches, phases = torch.tensor(trials, device=device).T
    return reaches[:, None], phases[:, None]


def pack(kind: Format, rounded: Rounded) -> Array:
    """Pack the rounded weights into GGUF bytes, one array row per matrix row."""

    def by_block(tensor: Tensor, count: int) -> Array:
        return np.asarray(tensor.T.contiguous().cpu().numpy().reshape(-1, count))

    groups, levels = kind.block // kind.group, by_block(rounded.levels, kind.block).astype(np.int16)
    codes = np.searchsorted(NON_LINEAR, levels) if kind.is_non_linear else levels - kind.lowest
    scales, offsets = by_block(rounded.scales, groups), by_block(rounded.offsets, groups)
    if kind.scale_range:
        units = [_pack_half(by_block(each, groups)[:, :1]) for each in (rounded.scale_units, rounded.offset_units)]
        fields = _pack_super_block(kind.name, codes, scales.astype(np.int16), offsets.astype(np.int16), *units)
    elif kind.name == "Q8_0":
        fields = [_pack_half(scales), levels]
    else:
        minimum = [_pack_half(-offsets)] if kind.has_offset else []
        fifth_bits = [_pack_bits(codes >> 4, 1, 1)] if kind.name.startswith("Q5") else []
        fields = [_pack_half(scales), *minimum, *fifth_bits, _pack_bits(codes, 4, 16)]
    return np.concatenate([field.astype(np.uint8) for field in fields], axis=1).reshape(rounded.levels.shape[1], -1)


def _pack_super_block(
    name: str, codes: Array, scales: Array, offsets: Array, unit: Array, offset_unit: Array
) -> list[Array]:
    biased = scales + 32
    if name == "Q2_K":
        return [scales | offsets << 4, _pack_bits(codes, 2, 32), unit, offset_unit]
    if name == "Q3_K":
        return [
            _pack_bits(codes >> 2, 1, 32),
            _pack_bits(codes, 2, 32),
            _pack_bits(biased, 4, 8),
            _pack_bits(biased >> 4, 2, 4),
            unit,
        ]
    if name == "Q6_K":
        return [_pack_bits(codes, 4, 64), _pack_bits(codes >> 4, 2, 32), scales, unit]
    if name == "IQ4_XS":
        return [unit, _pack_bits(biased >> 4, 2, 1), _pack_bits(biased, 4, 1), _pack_bits(codes, 4, 16)]
    # Scales have six bits. The first four take a byte each, whose top two bits hold the high bits of the last four.
    firsts = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, offsets)]
    lasts = scales[:, 4:] & 15 | (offsets[:, 4:] & 15) << 4
    fifth_bits = [_pack_bits(codes >> 4, 1, 32)] if name == "Q5_K" else []
    return [unit, offset_unit, *firsts, lasts, *fifth_bits, _pack_bits(codes, 4, 32)]


def _pack_bits(values: Array, width: int, stride: int) -> Array:
    """Pack the low `width` bits of each value. A byte holds values `stride` apart, the first in its low bits."""
    parts = (values.astype(np.uint8) & (1 << width) - 1).reshape(len(values), -1, 8 // width, stride)
    packed = parts[:, :, 0].copy()
    for index in range(1, 8 // width):
        packed |= parts[:, :, index] << index * width
    return packed.reshape(len(values), -1)


def _pack_half(values: Array) -> Array:
    return np.ascontiguousarray(values, "<f2").view(np.uint8)
