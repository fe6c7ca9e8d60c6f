"""NVFP4 and FP8 in float32 tensors: rounding as vLLM's kernels do it, decoding, and grids for GPTQ rounding."""

from typing import Any

import torch

Tensor = Any
BLOCK = 16
E2M1_MAX, E4M3_MAX = 6, 448
NVFP4_MAX = E2M1_MAX * E4M3_MAX
"""The largest value that a global scale of 1 can represent."""
_E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
# Each byte packs two values, with the first in the low 4 bits.
_E2M1_PAIRS = torch.stack([_E2M1[torch.arange(256) & 15], _E2M1[torch.arange(256) >> 4]], 1)
_EXPONENT_MASK = 0x7F800000
_LEAST_E4M3, _LEAST_PEAK, _FARTHEST_PEAK = 2.0**-9, 2.0**-20, 7


def round_to_fp8(values: Tensor, scale: float) -> Tensor:
    return _round_in_place(values / scale, 3, 2.0**-6, E4M3_MAX).mul_(scale)


def round_to_nvfp4(values: Tensor, global_scale: float) -> Tensor:
    """Scale each block of 16 to its largest value. Block scales are FP8, so a wrong global scale clips or zeroes."""
    blocks = values.reshape(-1, BLOCK)
    scales = round_to_fp8(blocks.abs().amax(1, keepdim=True) / E2M1_MAX, global_scale)
    codes = _round_in_place(blocks * torch.where(scales > 0, scales.reciprocal(), 0), 1, 1, E2M1_MAX)
    return codes.mul_(scales).reshape(values.shape)


def decode_nvfp4(packed: Tensor, block_scales: Tensor, global_scale: float) -> Tensor:
    blocks = _E2M1_PAIRS.to(packed.device).index_select(0, packed.flatten().int()).reshape(*block_scales.shape, BLOCK)
    return blocks.mul_(block_scales.float()[..., None] * global_scale).flatten(1)


def _round_in_place(values: Tensor, mantissa_bits: int, smallest_normal: float, largest: float) -> Tensor:
    """Round to nearest, ties to even, by adding a number so large that float32 drops the unwanted bits."""
    values.clamp_(-largest, largest)
    power_of_two = (values.view(torch.int32) & _EXPONENT_MASK).view(torch.float32).clamp_(min=smallest_normal)
    shift = 1.5 * 2 ** (23 - mantissa_bits)
    return values.add_(power_of_two, alpha=shift).sub_(power_of_two, alpha=shift)


def fit_global_scale(peak: Tensor, largest: float) -> Tensor:
    """Return a power of two under which `largest` holds twice the peak, as compensation and scale search need room.

    Under any such scale the format has the same values, which 16-bit floats hold exactly.
    """
    return (2 * peak.float().clamp(min=_LEAST_PEAK) / largest).log2().ceil().exp2()


class Nvfp4Grid:
    """NVFP4 as a grid for GPTQ rounding. Its values do not depend on which power of two the global scale is."""

    group = BLOCK
    has_offset = has_fine_scales = False
    largest = NVFP4_MAX

    def units(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        global_scale = fit_global_scale(weights.abs().amax(), self.largest)
        return (global_scale.expand_as(weights[:: self.group]).contiguous(),) * 2

    def candidates(self, weights: Tensor, scale_unit: Tensor, offset_unit: Tensor) -> tuple[Tensor, Tensor]:
        """Return the eight FP8 scales that put the block's peak between about 7 and 3.5."""
        first = self.stored(weights.abs().amax(0) / _FARTHEST_PEAK, scale_unit)
        steps = torch.arange(8, dtype=torch.int32, device=first.device)[:, None] << 20
        scales = self.stored((first.view(torch.int32) + steps).view(torch.float32), 1)
        return scales, torch.zeros_like(scales)

    def stored(self, values: Tensor, unit: Tensor) -> Tensor:
        return _round_in_place(values / unit, 3, 2.0**-6, E4M3_MAX).clamp_(min=_LEAST_E4M3)

    def to_nearest_level(self, values: Tensor) -> None:
        _round_in_place(values, 1, 1, E2M1_MAX)


class Fp8Grid(Nvfp4Grid):
    """FP8 with one scale for the whole matrix."""

    largest = E4M3_MAX

    def candidates(self, weights: Tensor, scale_unit: Tensor, offset_unit: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ones_like(scale_unit), torch.zeros_like(scale_unit)

    def to_nearest_level(self, values: Tensor) -> None:
        _round_in_place(values, 3, 2.0**-6, E4M3_MAX)
