"""What the gate says of one file."""

from typing import Literal

from quantship.frozen import Frozen
from quantship.recipe.model import Limits

Verdict = Literal["pass", "fail"]
Blame = Literal["source", "conversion", "quantization", "engine", "profile", "unknown"]


class Finding(Frozen):
    check: str
    severity: Literal["error", "warning", "info"]
    """Only an error rejects the file."""
    message: str
    blame: Blame | None = None
    """Where the check can tell by itself."""


class NotRun(Frozen):
    check: str
    reason: str


Notes = list[Finding | NotRun]
"""What a check gives."""


class Answer(Frozen):
    probe: str
    prompt: str
    text: str
    """Reasoning and content together."""
    tokens: int
    finish_reason: str | None
    error: str | None = None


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


class GateReport(Frozen):
    findings: tuple[Finding, ...]
    not_run: tuple[NotRun, ...] = ()
    answers: tuple[Answer, ...] = ()
    fidelity: Fidelity | None = None
    limits: Limits | None = None
    kernels: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return not any(finding.severity == "error" for finding in self.findings)
