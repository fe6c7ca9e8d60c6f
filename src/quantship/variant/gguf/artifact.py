"""A variant's files, and what their headers say of them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf.constants import LlamaFileType

from quantship.errors import BadArtifactError
from quantship.files import sha256_json
from quantship.store.step import StoredFile
from quantship.variant.gguf.header import Header, Tensor, read_header

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
TEMPLATE, DEFAULT_TEMPLATE = "tokenizer.chat_template", "default"
_FILE_TYPES = {41: "Q2_0", 42: "F8_E4M3"} | {
    kind.value: kind.name.partition("_")[2] for kind in LlamaFileType if kind != LlamaFileType.GUESSED
}


@dataclass(frozen=True)
class Artifact:
    model: str
    variant: str
    files: tuple[StoredFile, ...]
    """One file, or the parts of a split one in order."""
    projector: StoredFile | None = None

    @property
    def path(self) -> Path:
        """The file to load."""
        return self.files[0].path

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)

    @property
    def digest(self) -> str:
        return sha256_json([file.sha256 for file in self.files])


@dataclass(frozen=True)
class Gguf:
    """The headers of a model's parts, as one. A damaged file can hold a value of any type under any key."""

    headers: tuple[Header, ...]
    tensors: dict[str, Tensor]
    _arrays: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def keys(self) -> list[str]:
        return [*self.headers[0].metadata, *self.headers[0].arrays]

    @property
    def architecture(self) -> str:
        return self.text("general.architecture")

    @property
    def declared_type(self) -> str | None:
        return _FILE_TYPES.get(self.headers[0].metadata.get("general.file_type", -1))

    @property
    def templates(self) -> dict[str, str]:
        keys = [key for key in self.keys if key == TEMPLATE or key.startswith(f"{TEMPLATE}.")]
        return {key[len(TEMPLATE) + 1 :] or DEFAULT_TEMPLATE: self.text(key) for key in keys}

    def value(self, key: str) -> Any:
        if key not in self.headers[0].arrays:
            return self.headers[0].metadata.get(key)
        if key not in self._arrays:
            self._arrays[key] = self.headers[0].arrays[key].read()
        return self._arrays[key]

    def text(self, key: str) -> str:
        return value if isinstance(value := self.value(key), str) else ""

    def integer(self, key: str) -> int | None:
        return value if type(value := self.value(key)) is int else None

    def array(self, key: str, *elements: type) -> list[Any]:
        value = self.value(key)
        return value if isinstance(value, list) and value and isinstance(value[0], elements) else []


def read_gguf(artifact: Artifact) -> Gguf:
    return read_parts([file.path for file in artifact.files])


def read_parts(paths: Sequence[Path], *, needs_data: bool = True) -> Gguf:
    headers = tuple(read_header(path, needs_data=needs_data) for path in paths)
    tensors: dict[str, Tensor] = {}
    for tensor in (tensor for header in headers for tensor in header.tensors):
        if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
            raise BadArtifactError("file", f"{tensor.name} is in both {first.path.name} and {tensor.path.name}.")
    for index, (path, header) in enumerate(zip(paths, headers, strict=True)):
        number, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if (number, count) != (index, len(paths)):
            says = f"part {number + 1} of {count}" if type(number) is type(count) is int else "no part"
            raise BadArtifactError("file", f"{path.name} should be part {index + 1} of {len(paths)}, and is {says}.")
        declared = header.metadata.get("split.tensors.count", len(tensors))
        if len(paths) > 1 and declared != len(tensors):
            message = f"{path.name} counts {declared!r:.20} tensors, and the parts hold {len(tensors)}."
            raise BadArtifactError("file", f"{message} They may come from different uploads.")
    return Gguf(headers, tensors)


def layer_and_role(name: str) -> tuple[int | None, str]:
    """3 and `ffn_up.weight` for `blk.3.ffn_up.weight`."""
    match = re.fullmatch(r"blk\.([0-9]+)\.(.+)", name)
    return (int(match[1]), match[2]) if match else (None, name)


def type_shares(tensors: Iterable[Tensor]) -> dict[str, float]:
    """Of the weights, largest first."""
    weights: Counter[str] = Counter()
    for tensor in tensors:
        weights[tensor.type_name] += tensor.weights
    return {name: count / weights.total() for name, count in weights.most_common() if count}


@dataclass(frozen=True)
class Contents:
    parameters: int
    bits_per_weight: float
    layer_bits_per_weight: float
    """Without the embeddings and the output, which keep many bits and are much of a small model."""
    type_shares: dict[str, float]
    embedding_type: str | None
    output_type: str | None
    """The embedding's, where the two are one tensor."""
    context_tokens: int | None
    has_chat_template: bool


def read_contents(artifact: Artifact) -> Contents:
    headers = [read_header(file.path) for file in artifact.files]
    tensors = [tensor for header in headers for tensor in header.tensors if tensor.weights]
    if not tensors:
        raise BadArtifactError("file", f"{artifact.path.name} holds no tensors.")
    metadata = headers[0].metadata
    types = {tensor.name: tensor.type_name for tensor in tensors}
    return Contents(
        parameters=sum(tensor.weights for tensor in tensors),
        bits_per_weight=bits_per_weight(tensors),
        layer_bits_per_weight=bits_per_weight([t for t in tensors if t.name.startswith("blk.")] or tensors),
        type_shares=type_shares(tensors),
        embedding_type=types.get(EMBEDDING),
        output_type=types.get(OUTPUT) or types.get(EMBEDDING),
        context_tokens=metadata.get(f"{metadata.get('general.architecture')}.context_length"),
        has_chat_template=bool(metadata.get(TEMPLATE)),
    )


def bits_per_weight(tensors: list[Tensor]) -> float:
    return 8 * sum(tensor.size_bytes for tensor in tensors) / sum(tensor.weights for tensor in tensors)
