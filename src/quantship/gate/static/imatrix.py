"""How much of a GGUF its importance matrix covered."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantship.errors import BadArtifactError
from quantship.gate.report import Finding, NotRun
from quantship.gate.static.bits import is_layer_matrix
from quantship.gate.static.hyperparameters import main_layers
from quantship.gate.static.wording import grouped
from quantship.store.step import StoredFile
from quantship.variant.gguf.artifact import Gguf, layer_and_role
from quantship.variant.gguf.header import MAGIC, Tensor, read_header

CHECK = "imatrix"
_KEYS = "quantize.imatrix."
_SUMS = ".in_sum2"
# No entry is made for a few kinds of small matrix.
_ENOUGH_ENTRIES = 0.9
_MORE_TEXT = "They are rounded without it. Compute it again on a longer and more varied text."


@dataclass(frozen=True)
class _Entry:
    """A sum of squared activations for each column of each expert."""

    offset: int
    count: int

    def read(self, path: Path) -> NDArray[np.float32]:
        return np.fromfile(path, "<f4", self.count, offset=self.offset)


def check_imatrix(gguf: Gguf, imatrix: StoredFile | None) -> Iterator[Finding | NotRun]:
    layers = main_layers(gguf)
    # Calibration never runs an MTP head.
    matrices = [
        tensor
        for tensor in gguf.tensors.values()
        if tensor.weights and is_layer_matrix(tensor) and (layer_and_role(tensor.name)[0] or 0) < layers
    ]
    if not any(key.startswith(_KEYS) for key in gguf.keys) or not matrices:
        yield NotRun(check=CHECK, reason="The file was made without an importance matrix.")
    elif imatrix is None:
        yield from _from_keys(gguf, matrices)
    else:
        try:
            entries = _read_entries(imatrix.path)
        except (BadArtifactError, ValueError, struct.error):
            yield NotRun(check=CHECK, reason=f"{imatrix.path.name} cannot be read as an importance matrix.")
        else:
            yield from _from_file(imatrix.path, entries, matrices)


def _from_keys(gguf: Gguf, matrices: list[Tensor]) -> Iterator[Finding | NotRun]:
    entries, chunks = (gguf.integer(f"{_KEYS}{key}_count") for key in ("entries", "chunks"))
    if entries is None:
        yield NotRun(check=CHECK, reason="The file does not say how much its importance matrix covered.")
        return
    origin = f", from {chunks:,} chunks of text" if chunks else ""
    message = f"Its importance matrix had {entries:,} entries for {len(matrices):,} matrices{origin}."
    yield Finding(
        check=CHECK, severity="warning" if entries < _ENOUGH_ENTRIES * len(matrices) else "info", message=message
    )
    if any(len(tensor.shape) > 2 for tensor in matrices):
        yield NotRun(check=CHECK, reason="Only the importance matrix itself says which experts calibration reached.")


def _from_file(path: Path, entries: dict[str, _Entry], matrices: list[Tensor]) -> Iterator[Finding]:
    uncovered, unusable, unreached = [], [], []
    experts = reached = 0
    for tensor in matrices:
        width, _, count = (*tensor.shape, 1)[:3]
        if not (entry := entries.get(tensor.name)):
            uncovered.append(tensor.name)
        elif entry.count != width * count or not (np.isfinite(sums := entry.read(path)) & (sums >= 0)).all():
            unusable.append(tensor.name)
        else:
            idle = int(np.count_nonzero(~sums.reshape(count, width).any(axis=1)))
            if count > 1:
                experts, reached = experts + count, reached + count - idle
                unreached += [f"{tensor.name} ({idle} of {count})"] if idle else []
            elif idle:
                uncovered.append(tensor.name)
    covered = len(matrices) - len(uncovered) - len(unusable)
    of_experts = f", and {reached:,} of their {experts:,} experts" if experts else ""
    message = f"The importance matrix covers {covered:,} of {len(matrices):,} matrices{of_experts}."
    yield Finding(check=CHECK, severity="info", message=message)
    next_step = "Compute it again, from this model."
    yield from grouped(CHECK, "Entries of the importance matrix that are misshapen or not finite", unusable, next_step)
    problem = "Matrices that the importance matrix does not cover"
    yield from grouped(CHECK, problem, uncovered, next_step, "warning" if covered else "error")
    yield from grouped(CHECK, "Experts that calibration never reached", unreached, _MORE_TEXT, "warning")


def _read_entries(path: Path) -> dict[str, _Entry]:
    with path.open("rb") as file:
        start = file.read(4)
        if start == MAGIC:
            sums = [tensor for tensor in read_header(path).tensors if tensor.name.endswith(_SUMS)]
            return {tensor.name.removesuffix(_SUMS): _Entry(tensor.offset, tensor.size_bytes // 4) for tensor in sums}
        # llama.cpp's earlier format: a count, then for each entry its name, its calls and its values.
        entries = {}
        for _ in range(struct.unpack("<I", start)[0]):
            (length,) = struct.unpack("<I", file.read(4))
            if not 0 < length < 1024:
                raise ValueError("no name")
            name, (_, count) = file.read(length).decode(), struct.unpack("<II", file.read(8))
            entries[name] = _Entry(file.tell(), count)
            if file.seek(4 * count, 1) > path.stat().st_size:
                raise ValueError("cut short")
        return entries
