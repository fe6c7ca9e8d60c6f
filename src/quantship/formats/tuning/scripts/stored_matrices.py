"""Reads matrices from GGUF and safetensors files, and finds the same rows among the weights of a transformers model.

Converters and transformers rename, split, fuse and reorder tensors differently for each architecture. Matching rows by
their content avoids a table per architecture.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

Tensor = Any
Stored = dict[str, Any]
"""A tensor's path, offset, dtype, shape and column stride."""
_SLAB_WEIGHTS = 1 << 23
_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
}
_SAMPLE_ROWS = 64
_LEAST_SHARE_FOUND = 0.45  # a converter may pad the vocabulary, or join two matrices


def read(stored: Stored, first: int = 0, count: int | None = None) -> Tensor:
    """Read `count` rows, or all from `first` on."""
    dtype, (rows, width) = _DTYPES[stored["dtype"]], stored["shape"]
    row_bytes, count = width * dtype.itemsize, min(count or rows, rows - first)
    if (stride := stored["column_stride"]) > 1:
        span = np.memmap(
            stored["path"], np.uint8, "c", stored["offset"], ((width - 1) * stride + rows) * dtype.itemsize
        )
        return torch.from_numpy(span).view(dtype).as_strided((count, width), (1, stride), first).contiguous()
    data = np.fromfile(stored["path"], np.uint8, count * row_bytes, offset=stored["offset"] + first * row_bytes)
    return torch.from_numpy(data).view(dtype).reshape(count, width)


@dataclass(frozen=True, eq=False)
class Matrix:
    """One matrix, or the same projection of all experts of a layer, with their rows in turn."""

    name: str
    parts: list[Stored]
    """One for each expert."""
    uses: list[str]

    @property
    def shape(self) -> tuple[int, int, int]:
        rows, width = self.parts[0]["shape"]
        return len(self.parts), rows, width

    def take(self, rows: list[int]) -> Tensor:
        places = (divmod(row, self.shape[1]) for row in rows)
        return torch.cat([read(self.parts[expert], row, 1) for expert, row in places])

    def slabs(self) -> Iterator[Tensor]:
        _, rows, width = self.shape
        count = max(1, _SLAB_WEIGHTS // width)
        return (read(part, first, count) for part in self.parts for first in range(0, rows, count))


class Matcher:
    """Pairs matrices with weights, by a sample of their rows. Give it the weights in the order of the matrices."""

    def __init__(self, matrices: list[Matrix]) -> None:
        self._matrices = matrices
        self._samples = torch.stack([self._sample(matrix) for matrix in matrices])
        self._twins = self._samples.sum(1).tolist()
        """Equal for identical matrices, as in a merged model or a cloned head. Each weight claims one of them."""
        self.weights: dict[Matrix, str] = {}
        """The name of each matched matrix's weight."""

    @staticmethod
    def _sample(matrix: Matrix) -> Tensor:
        experts, rows, _ = matrix.shape
        return _fingerprint(matrix.take(np.linspace(0, experts * rows - 1, _SAMPLE_ROWS, dtype=int).tolist()))

    def claim(self, weights: Mapping[str, Tensor]) -> None:
        """`weights` are [rows, width], or [experts, rows, width]."""
        claimed: dict[int, str] = {}
        is_telling = self._samples != 0  # any weight may have rows of zeros
        for name, weight in weights.items():
            is_found = (_locate(self._samples, _fingerprint_all(weight).sort().values) >= 0) & is_telling
            for index in (is_found.sum(1) > _LEAST_SHARE_FOUND * is_telling.sum(1)).nonzero().flatten().tolist():
                matrix, twin = self._matrices[index], self._twins[index]
                if matrix not in self.weights and claimed.get(twin) != name and matrix.shape[2] == weight.shape[-1]:
                    self.weights[matrix] = claimed[twin] = name

    def claim_copies(self) -> None:
        """Give each matrix that is left the weight of an identical one: a converter may untie the output."""
        pairs = list(zip(self._matrices, self._twins, strict=True))
        owners = {twin: self.weights[matrix] for matrix, twin in pairs if matrix in self.weights}
        self.weights = {matrix: owners[twin] for matrix, twin in pairs if twin in owners} | self.weights


def locate_rows(matrix: Matrix, weight: Tensor) -> Tensor:
    """Return the index of each of the matrix's rows in the weight, or -1. Equal rows are paired in order."""
    own, rows = _fingerprint_all(weight).sort(stable=True)
    wanted, places = torch.cat(list(map(_fingerprint, matrix.slabs()))).sort(stable=True)
    first = _locate(wanted, own)
    # Experts that were copied from one MLP have the same rows.
    repeat = torch.arange(len(wanted)) - torch.searchsorted(wanted, wanted)
    found = torch.minimum(first + repeat, torch.searchsorted(own, wanted, right=True) - 1)
    return torch.empty_like(places).scatter_(0, places, torch.where(first >= 0, rows[found], -1))


def _locate(wanted: Tensor, among_sorted: Tensor) -> Tensor:
    nearest = torch.searchsorted(among_sorted, wanted).clamp_(max=len(among_sorted) - 1)
    return torch.where(among_sorted[nearest] == wanted, nearest, -1)


def _fingerprint_all(weight: Tensor) -> Tensor:
    slabs = weight.flatten(0, -2).split(max(1, _SLAB_WEIGHTS // weight.shape[-1]))
    return torch.cat([_fingerprint(slab.cpu()) for slab in slabs])


def _fingerprint(rows: Tensor) -> Tensor:
    words = rows.bfloat16().contiguous().view(torch.int64)
    factors = torch.randint(1 << 62, words.shape[1:], generator=torch.Generator().manual_seed(0)) * 2 + 1
    return (words * factors).sum(1)
