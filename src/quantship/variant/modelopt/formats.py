"""The number formats of an export, in numpy: how to read them, and how near they can come to a weight."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

BLOCK_WEIGHTS = 16
"""NVFP4 weights that share one E4M3 scale."""
NVFP4_BITS = 4 + 8 / BLOCK_WEIGHTS
_E2M1_MAX, _E4M3_MAX, _E4M3_MIN = 6, 448, 2.0**-9


def _values(exponent_bits: int, mantissa_bits: int) -> Floats:
    """Of every code of a small float, in order."""
    exponent, mantissa = np.divmod(np.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits)
    bias = (1 << (exponent_bits - 1)) - 1
    sizes = ((exponent > 0) + mantissa / (1 << mantissa_bits)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E4M3 = _values(4, 3)
E4M3[[0x7F, 0xFF]] = np.nan
# A byte holds two weights, the first in its low half.
_E2M1_PAIRS = _values(2, 1)[np.stack([np.arange(256) & 15, np.arange(256) >> 4], axis=1)]


def decode_nvfp4(packed: NDArray[np.uint8], block_scales: Floats, global_scale: float) -> Floats:
    blocks = _E2M1_PAIRS.take(packed, axis=0).reshape(*block_scales.shape, BLOCK_WEIGHTS)
    blocks *= (block_scales * np.float32(global_scale))[..., None]
    return blocks.reshape(len(packed), -1)


def nearest_nvfp4(weights: Floats, global_scale: float) -> Floats:
    """Plain rounding, with each block scaled to its largest weight."""
    blocks = weights.reshape(-1, BLOCK_WEIGHTS)
    # numpy reduces along a long axis many times faster.
    largest = np.abs(blocks.T, order="C").max(axis=0)[:, None]
    scales = np.maximum(nearest_fp8(largest / _E2M1_MAX, global_scale), np.float32(_E4M3_MIN * global_scale))
    return (_round(np.divide(blocks, scales), 1, 1, _E2M1_MAX) * scales).reshape(weights.shape)


def nearest_fp8(weights: Floats, scale: float) -> Floats:
    return _round(weights / np.float32(scale), 3, 2.0**-6, _E4M3_MAX) * np.float32(scale)


def _round(values: Floats, mantissa_bits: int, smallest_normal: float, largest: float) -> Floats:
    values = np.clip(values, -largest, largest)
    power_of_two = (values.view(np.uint32) & np.uint32(0x7F800000)).view(np.float32)
    step = np.maximum(power_of_two, np.float32(smallest_normal)) / np.float32(1 << mantissa_bits)
    return (np.rint(values / step) * step).astype(np.float32, copy=False)
