"""A variant's files, and what their headers say of them."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from quantship.errors import BadArtifactError
from quantship.files import sha256_json
from quantship.store.step import StoredFile
from quantship.variant.gguf.header import Tensor, read_header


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
    weights: Counter[str] = Counter()
    for tensor in tensors:
        weights[tensor.type_name] += tensor.weights
    metadata = headers[0].metadata
    types = {tensor.name: tensor.type_name for tensor in tensors}
    return Contents(
        parameters=weights.total(),
        bits_per_weight=_bits_per_weight(tensors),
        layer_bits_per_weight=_bits_per_weight([t for t in tensors if t.name.startswith("blk.")] or tensors),
        type_shares={name: count / weights.total() for name, count in weights.most_common()},
        embedding_type=types.get("token_embd.weight"),
        output_type=types.get("output.weight") or types.get("token_embd.weight"),
        context_tokens=metadata.get(f"{metadata.get('general.architecture')}.context_length"),
        has_chat_template=bool(metadata.get("tokenizer.chat_template")),
    )


def _bits_per_weight(tensors: list[Tensor]) -> float:
    return 8 * sum(tensor.size_bytes for tensor in tensors) / sum(tensor.weights for tensor in tensors)
