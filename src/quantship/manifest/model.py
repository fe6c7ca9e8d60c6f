"""manifest.json. It can be published, so it holds no local path and no user's text."""

from typing import Any, Literal

from quantship.benchmark.speed import Speed
from quantship.frozen import Frozen
from quantship.gate.report import Blame, Fidelity, Finding, NotRun, Verdict
from quantship.recipe.model import Limits
from quantship.target.machine import Machine

MANIFEST_NAME = "manifest.json"


class FileEntry(Frozen):
    path: str
    size_bytes: int
    sha256: str


class SourceEntry(Frozen):
    name: str
    repo: str | None
    commit: str | None
    files: tuple[FileEntry, ...]


class TextEntry(Frozen):
    origin: str
    sha256: str
    tokens: int


class Skipped(Frozen):
    name: str
    reason: str


class VariantEntry(Frozen):
    name: str
    verdict: Verdict
    status: Literal["passed", "rejected", "error", "not built"]
    """Why a verdict is `fail`: the gate said so, a tool failed, or something that it needs did."""
    blame: Blame | None = None
    findings: tuple[Finding, ...] = ()
    not_run: tuple[NotRun, ...] = ()
    released: bool = False
    path: str | None = None
    """The file to load, where it is in the release."""
    size_bytes: int | None = None
    files: tuple[FileEntry, ...] = ()
    """The bytes that the verdict is for, released or not."""
    parameters: int | None = None
    bits_per_weight: float | None = None
    layer_bits_per_weight: float | None = None
    type_shares: dict[str, float] | None = None
    fidelity: Fidelity | None = None
    limits: Limits | None = None
    speed: Speed | None = None
    transcripts: str | None = None


class Manifest(Frozen):
    schema_version: Literal[1] = 1
    verdict: Verdict
    blame: Blame | None
    source: SourceEntry
    recipe: dict[str, Any]
    tools: dict[str, str]
    target: str
    machine: Machine
    calibration: TextEntry | None
    evaluation: TextEntry
    variants: tuple[VariantEntry, ...]
    """The baseline first."""
    skipped: tuple[Skipped, ...]
    projector: str | None
    imatrix: FileEntry | None
    """The matrix that was used. It is in the folder only where it is among `files`."""
    files: tuple[FileEntry, ...]
    """Every other file in the folder."""
