"""A quantized checkpoint, as a folder of files that are known by their hashes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from quantship.files import sha256_json
from quantship.frozen import Frozen
from quantship.store.step import StoredFile


class Calibration(Frozen):
    """How an export was made."""

    preset: str
    method: str
    device: str
    tokens: int
    experts: int
    """Those whose inputs are quantized, over all layers. No other expert depends on the text."""
    unreached_experts: tuple[str, ...]
    text_ends_before_cap: bool = False
    """If so, a higher modelopt.max_calibration_tokens reaches no further expert."""


@dataclass(frozen=True)
class Export:
    model: str
    variant: str
    folder: Path
    """What an engine loads."""
    files: Mapping[str, StoredFile]
    """By their paths in the folder. They are released as they are."""
    calibration: Calibration | None = None
    """None for a folder that was not made in this run."""

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files.values())

    @property
    def digest(self) -> str:
        return sha256_json({name: file.sha256 for name, file in self.files.items()})
