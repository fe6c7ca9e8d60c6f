"""The verdict of `quantship check`, and its record on disk."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from quantship.check.transcripts import LineReport
from quantship.files import sha256_json, write_atomically
from quantship.frozen import Frozen
from quantship.gate.report import (
    Blame,
    Fidelity,
    Finding,
    GateReport,
    NotRun,
    Rate,
    Verdict,
    blamed,
    first_stage,
    not_run,
    report_of,
)
from quantship.gate.transcript import as_lines
from quantship.manifest.model import FileEntry
from quantship.recipe.gate import FIDELITY_CHECKS, FILE_CHECKS, Depth, Limits


class Checked(Frozen):
    """What a verdict is for."""

    name: str
    files: tuple[FileEntry, ...] = ()
    bits_per_weight: float | None = None
    type_shares: dict[str, float] | None = None
    depth: Depth | None = None
    engine: str | None = None
    target: str | None = None
    profile: str | None = None


class Result(Frozen):
    schema_version: Literal[1] = 1
    verdict: Verdict
    blame: Blame | None
    checked: Checked
    findings: tuple[Finding, ...]
    not_run: tuple[NotRun, ...]
    rates: tuple[Rate, ...] = ()
    fidelity: Fidelity | None = None
    source_fidelity: Fidelity | None = None
    limits: Limits | None = None
    transcripts_path: Path | None = None


def report_on(lines: Sequence[LineReport]) -> GateReport:
    """One finding for each kind of fault, however many lines have it."""
    found: dict[str, list[tuple[int, Finding]]] = defaultdict(list)
    for line in lines:
        for finding in line.findings:
            found[finding.check].append((line.line, finding))
    findings = []
    for (number, first), *rest in found.values():
        message = f"In {len(rest) + 1:,} of {len(lines):,} lines. Line {number}: {first.message}"
        findings.append(first.model_copy(update={"message": message}))
    unseen = not_run((*FILE_CHECKS, "load", *FIDELITY_CHECKS, "rates"), "Transcripts show only what was said.")
    why = "To tell the source from the file and its server, check the file that wrote them with --source."
    return blamed(report_of([*findings, *unseen]), "unknown", why)


def result_of(checked: Checked, report: GateReport, home: Path | None = None) -> Result:
    """With a home, the transcripts are saved there."""
    path = None
    if home and report.transcripts:
        lines = as_lines(report.transcripts).decode()
        name = re.sub(r"[^\w.-]+", "-", checked.name)[-100:]
        path = home / "checks" / f"{name}-{sha256_json(lines)[:12]}.jsonl"
        write_atomically(path, lines)
    order = ("error", "warning", "info")
    return Result(
        verdict="pass" if report.passed else "fail",
        blame=first_stage(report.findings),
        checked=checked,
        findings=tuple(sorted(report.findings, key=lambda finding: order.index(finding.severity))),
        transcripts_path=path,
        **{name: getattr(report, name) for name in ("not_run", "rates", "fidelity", "source_fidelity", "limits")},
    )
