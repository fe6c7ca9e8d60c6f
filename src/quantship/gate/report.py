"""What the gate says of one file, on one engine with one profile."""

from collections.abc import Iterable
from typing import Any, Literal, get_args

from quantship.errors import Severity
from quantship.frozen import Frozen
from quantship.gate.transcript import Answer, Session
from quantship.recipe.gate import Limits

Verdict = Literal["pass", "fail"]
Blame = Literal["source", "conversion", "quantization", "engine", "profile", "unknown"]
"""In the order of the stages."""
WITHOUT_A_SOURCE = "Only the part that needs no source ran; nothing was compared with one."


class Finding(Frozen):
    check: str
    severity: Severity
    """Only an error rejects the file."""
    message: str
    blame: Blame | None = None
    """For an error: the first stage at which it appears."""


class NotRun(Frozen):
    check: str
    reason: str


Notes = list[Finding | NotRun]
"""What a check gives."""


class Fidelity(Frozen):
    """Against the reference, which is the baseline in the same engine."""

    method: Literal["llama-cpp-python", "llama-perplexity", "top-k estimate", "transformers", "reference"]
    """`reference` marks the baseline: only its perplexity is measured, the rest holds by definition."""
    positions: int
    kld: float
    kld_error: float
    kld_p99: float
    top_token_agreement: float
    perplexity: float
    perplexity_ratio: float

    @classmethod
    def of_the_reference(cls, positions: int, perplexity: float) -> "Fidelity":
        itself = {"kld": 0, "kld_error": 0, "kld_p99": 0, "top_token_agreement": 1, "perplexity_ratio": 1}
        return cls(method="reference", positions=positions, perplexity=perplexity, **itself)


class Rate(Frozen):
    """How many samples of one exercise show one kind of fault."""

    check: str
    exercise: str
    failed: int
    samples: int
    interval: tuple[float, float]
    """At 95%."""
    source_failed: int | None = None
    source_interval: tuple[float, float] | None = None


class GateReport(Frozen):
    findings: tuple[Finding, ...]
    not_run: tuple[NotRun, ...] = ()
    transcripts: tuple[Answer | Session, ...] = ()
    rates: tuple[Rate, ...] = ()
    fidelity: Fidelity | None = None
    source_fidelity: Fidelity | None = None
    """The baseline's, against the source in transformers."""
    limits: Limits | None = None
    kernels: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return not errors_in(self.findings)

    @property
    def notes(self) -> Notes:
        return [*self.findings, *self.not_run]

    def adding(self, notes: Iterable[Finding | NotRun], **facts: Any) -> "GateReport":
        every = list(dict.fromkeys((*self.notes, *notes)))
        findings = tuple(note for note in every if isinstance(note, Finding))
        not_run = tuple(note for note in every if isinstance(note, NotRun))
        return self.model_copy(update={"findings": findings, "not_run": not_run, **facts})


def report_of(notes: Iterable[Finding | NotRun], **facts: Any) -> GateReport:
    return GateReport(findings=()).adding(notes, **facts)


def errors_in(notes: Iterable[Finding | NotRun]) -> list[Finding]:
    return [note for note in notes if isinstance(note, Finding) and note.severity == "error"]


def not_run(checks: Iterable[str], reason: str) -> Notes:
    return [NotRun(check=check, reason=reason) for check in checks]


def first_stage(notes: Iterable[Finding | NotRun]) -> Blame | None:
    """None where nothing failed."""
    stages = [error.blame or "unknown" for error in errors_in(notes)]
    return min(stages, key=get_args(Blame).index, default=None)


def blamed(report: GateReport, stage: Blame, why: str) -> GateReport:
    """An error whose own check has named a stage keeps it."""
    if all(error.blame for error in errors_in(report.findings)):
        return report
    findings = tuple(
        finding.model_copy(update={"blame": finding.blame or stage}) if finding.severity == "error" else finding
        for finding in report.findings
    )
    return report.model_copy(update={"findings": (*findings, Finding(check="blame", severity="info", message=why))})
