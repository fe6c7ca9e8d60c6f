"""A quantized checkpoint, as a folder of files that are known by their hashes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from quantship.files import sha256_json
from quantship.store.step import StoredFile


@dataclass(frozen=True)
class Export:
    model: str
    variant: str
    folder: Path
    """What an engine loads."""
    files: Mapping[str, StoredFile]
    """By their paths in the folder. They are released as they are."""

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files.values())

    @property
    def digest(self) -> str:
        return sha256_json({name: file.sha256 for name, file in self.files.items()})
