"""Reads a GGUF's header.

The gguf package's reader keeps an array object for every token of the vocabulary, which takes seconds and
hundreds of MB, and it refuses tensor types that are newer than it. This one skips arrays and takes any type.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from quantship.errors import BadArtifactError

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MAX_STRING_BYTES = 1 << 26
_MAX_ENTRIES = 1 << 20


@dataclass(frozen=True)
class Tensor:
    name: str
    type_name: str
    weights: int
    size_bytes: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    """Without its arrays."""
    tensors: list[Tensor]


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        try:
            return _Parser(file, path.stat().st_size).header()
        except ValueError as error:
            raise BadArtifactError("file", f"{path.name} is not a whole GGUF file: {error}.") from error


class _Parser:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self.file = file
        self.size = size

    def header(self) -> Header:
        if self.file.read(4) != b"GGUF" or self.scalar("I") not in (2, 3):
            raise ValueError("it does not begin as one")
        tensor_count, key_count = self.scalar("Q"), self.scalar("Q")
        if max(tensor_count, key_count) > _MAX_ENTRIES:
            raise ValueError("its header claims too many entries")
        metadata = {self.string(): self.value(self.scalar("I")) for _ in range(key_count)}
        entries = sorted(self.tensor_entry() for _ in range(tensor_count))
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment <= 0:
            raise ValueError("its alignment is no positive number")
        data_bytes = self.size - -(-self.file.tell() // alignment) * alignment
        ends = [*(entry[0] for entry in entries[1:]), data_bytes]
        tensors = [
            _tensor(name, kind, weights, room=min(end, data_bytes) - offset)
            for (offset, name, kind, weights), end in zip(entries, ends, strict=False)
        ]
        return Header({key: value for key, value in metadata.items() if value is not None}, tensors)

    def tensor_entry(self) -> tuple[int, str, int, int]:
        name, dimensions = self.string(), self.scalar("I")
        if dimensions > 4:
            raise ValueError(f"a tensor has {dimensions} dimensions")
        weights = math.prod(self.scalar("Q") for _ in range(dimensions))
        kind, offset = self.scalar("I"), self.scalar("Q")
        return offset, name, kind, weights

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.scalar(_code(kind))
        element, count = self.scalar("I"), self.scalar("Q")
        if element == _STRING:
            for _ in range(count):
                self.skip(self.scalar("Q"))
        else:
            self.skip(count * struct.calcsize(_code(element)))
        return None

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.read(struct.calcsize(code)))[0]

    def string(self) -> str:
        length = self.scalar("Q")
        if length > _MAX_STRING_BYTES:
            raise ValueError("a string in its header is too long")
        return self.read(length).decode(errors="replace")

    def read(self, count: int) -> bytes:
        data = self.file.read(count)
        if len(data) < count:
            raise ValueError("its header is cut short")
        return data

    def skip(self, count: int) -> None:
        if count > self.size:
            raise ValueError("its header is cut short")
        self.file.seek(count, 1)


def _code(kind: int) -> str:
    if kind not in _SCALARS:
        raise ValueError(f"its header holds a value of the unknown type {kind}")
    return _SCALARS[kind]


def _tensor(name: str, kind: int, weights: int, room: int) -> Tensor:
    try:
        known = GGMLQuantizationType(kind)
    except ValueError:
        type_name, size_bytes = f"type {kind}", max(room, 1)
    else:
        block_weights, block_bytes = GGML_QUANT_SIZES[known]
        type_name, size_bytes = known.name, weights // block_weights * block_bytes
    if size_bytes > room:
        raise ValueError(f"the data of {name} is cut short")
    return Tensor(name, type_name, weights, size_bytes)
