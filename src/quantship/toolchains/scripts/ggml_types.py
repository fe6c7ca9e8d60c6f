"""Decodes and rounds tensors with the ggml that will run them, which knows a fork's types too."""

import ctypes
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_int64
_TO_FLOAT = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _COUNT)
# ggml has no decoder for these.
_PLAIN = {"F32": "<f4", "F64": "<f8", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}
_NVFP4_SCALE_BYTES, _E4M3_NAN = 4, 0x7F


class _Traits(ctypes.Structure):
    """The start of ggml_type_traits."""

    _fields_ = (
        ("type_name", ctypes.c_char_p),
        ("blck_size", _COUNT),
        ("blck_size_interleave", _COUNT),
        ("type_size", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", _TO_FLOAT),
    )


@dataclass(frozen=True)
class Codec:
    library: ctypes.CDLL
    number: int
    name: str
    block_weights: int
    block_bytes: int
    is_quantized: bool
    to_float: Callable[..., Any]

    def size_bytes(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes

    def decode(self, data: Bytes) -> Floats:
        if self.name in _PLAIN:
            return data.view(_PLAIN[self.name]).astype(np.float32)
        values = np.empty(len(data) // self.block_bytes * self.block_weights, np.float32)
        self.to_float(data.ctypes.data, values.ctypes.data, len(values))
        if self.name == "NVFP4":
            # The CPU reads a NaN scale as zero and ignores a sign. A GPU need not.
            is_invalid = data.reshape(-1, self.block_bytes)[:, :_NVFP4_SCALE_BYTES] >= _E4M3_NAN
            if is_invalid.any():
                values.reshape(is_invalid.size, -1)[is_invalid.ravel()] = np.nan
        return values

    def rounded(self, rows: Floats) -> Floats:
        """What llama-quantize makes of these rows when all columns matter alike."""
        if self.name in _PLAIN:
            return rows
        rows, data = np.ascontiguousarray(rows), np.empty(self.size_bytes(rows.size), np.uint8)
        alike = np.ones(rows.shape[1], np.float32)
        importance = alike.ctypes.data if self.library.ggml_quantize_requires_imatrix(self.number) else None
        self.library.ggml_quantize_chunk(self.number, rows.ctypes.data, data.ctypes.data, 0, *rows.shape, importance)
        return self.decode(data).reshape(rows.shape)

    def as_bf16(self, data: Bytes, values: Floats) -> NDArray[np.uint16]:
        if self.name == "BF16":
            return data.view(np.uint16)
        codes = np.empty(values.size, np.uint16)
        self.library.ggml_fp32_to_bf16_row(values.ctypes.data, codes.ctypes.data, values.size)
        return codes


def load_codecs(library_path: Path, header_path: Path) -> dict[int, Codec]:
    library = ctypes.CDLL(str(library_path))
    library.ggml_get_type_traits.restype = ctypes.POINTER(_Traits)
    library.ggml_quantize_requires_imatrix.restype = ctypes.c_bool
    library.ggml_quantize_chunk.argtypes = [ctypes.c_int, _POINTER, _POINTER, _COUNT, _COUNT, _COUNT, _POINTER]
    library.ggml_fp32_to_bf16_row.argtypes = [_POINTER, _POINTER, _COUNT]
    codecs = {}
    # The library aborts when asked about a number that it lacks, and only its header lists them.
    for name, number in re.findall(r"^\s*GGML_TYPE_(?!COUNT)(\w+)\s*=\s*(\d+)", header_path.read_text(), re.MULTILINE):
        traits = library.ggml_get_type_traits(int(number)).contents
        if traits.blck_size and (traits.to_float or name in _PLAIN):
            sizes = (traits.blck_size, traits.type_size, traits.is_quantized)
            codecs[int(number)] = Codec(library, int(number), name, *sizes, traits.to_float)
    return codecs
