"""manifest.json. It can be published, so it holds no local path and no user's text."""

from typing import Any, Literal

from pydantic import JsonValue

from quantship.benchmark.speed import Speed
from quantship.frozen import Frozen
from quantship.gate.report import Blame, Fidelity, Finding, NotRun, Rate, Verdict
from quantship.profile.profile import EngineName, Profile
from quantship.recipe.gate import Limits
from quantship.target.machine import Machine

MANIFEST_NAME = "manifest.json"
Clearance = Literal["public", "private", "none"]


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


class RunEntry(Frozen):
    """The verdict on one engine, target and profile."""

    engine: EngineName
    engine_version: str
    target: str
    profile: Profile
    names_local_files: bool = False
    """Their folders are left out of `profile`, so serving it takes the recipe."""
    draft: SourceEntry | None = None
    verdict: Verdict
    status: Literal["passed", "rejected", "error"]
    blame: Blame | None = None
    findings: tuple[Finding, ...] = ()
    not_run: tuple[NotRun, ...] = ()
    kernels: tuple[str, ...] = ()
    rates: tuple[Rate, ...] = ()
    fidelity: Fidelity | None = None
    source_fidelity: Fidelity | None = None
    """The baseline's, against the source in transformers."""
    limits: Limits | None = None
    speed: Speed | None = None
    transcripts: str | None = None


class KnownIssue(Frozen):
    """A way to serve a released variant that failed, and that the recipe does not require."""

    engine: str
    target: str
    profile: str
    check: str
    message: str
    blame: Blame | None


class VariantEntry(Frozen):
    """`engine`, `speed` and `transcripts` are the first run's; `fidelity` and `limits`, the first that has them."""

    name: str
    verdict: Verdict
    status: Literal["passed", "rejected", "error", "not built"]
    """Why a verdict is `fail`: the gate said so, a tool failed, or something that it needs did."""
    blame: Blame | None = None
    findings: tuple[Finding, ...] = ()
    not_run: tuple[NotRun, ...] = ()
    known_issues: tuple[KnownIssue, ...] = ()
    released: bool = False
    clearance: Clearance | None = None
    """Where it may be published. None in a manifest from before this key."""
    waiver: str | None = None
    folder: str | None = None
    """The name of the release folder that its paths start from."""
    path: str | None = None
    """The file or the folder to load, where it is in the release."""
    size_bytes: int | None = None
    files: tuple[FileEntry, ...] = ()
    """The bytes that the verdict is for, released or not."""
    parameters: int | None = None
    bits_per_weight: float | None = None
    layer_bits_per_weight: float | None = None
    type_shares: dict[str, float] | None = None
    quantization: dict[str, JsonValue] | None = None
    """What ModelOpt did."""
    w4a4_verified: bool | None = None
    engine: EngineName | None = None
    fidelity: Fidelity | None = None
    limits: Limits | None = None
    speed: Speed | None = None
    transcripts: str | None = None
    runs: tuple[RunEntry, ...] = ()


class Manifest(Frozen):
    schema_version: Literal[1] = 1
    verdict: Verdict
    blame: Blame | None
    source: SourceEntry
    recipe: dict[str, Any]
    tools: dict[str, str]
    target: str
    targets_not_measured: tuple[str, ...] = ()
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
