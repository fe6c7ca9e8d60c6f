"""The result of `quantship check`, as `--json` prints it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from quantship.api.evals import EvalResult
from quantship.api.findings import (
    Blame,
    Fidelity,
    Finding,
    GateReport,
    Metric,
    NotRun,
    Rate,
    Verdict,
    as_lines,
    assign_blame,
    first_stage,
    not_run,
    report_of,
)
from quantship.api.source_entry import FileEntry
from quantship.core.files import home_folder, sha256_json, write_atomically
from quantship.core.models import Frozen
from quantship.core.store import Store
from quantship.recipe.gate import FIDELITY_CHECKS, FILE_CHECKS, Depth, Limits
from quantship.recipe.load import load_recipe
from quantship.stages.behaviour.text_judge import choose_judge
from quantship.stages.behaviour.transcripts import LineReport, check_transcripts


class Checked(Frozen):
    """The files, engine and profiles that a verdict applies to."""

    name: str
    files: tuple[FileEntry, ...] = ()
    bits_per_weight: float | None = None
    type_shares: dict[str, float] | None = None
    depth: Depth | None = None
    engine: str | None = None
    target: str | None = None
    profile: str | None = None
    further_profiles: tuple[str, ...] = ()
    """The other profiles that were tested. Their findings name the profile; the figures come from `profile` only."""


class Result(Frozen):
    schema_version: Literal[1] = 1
    verdict: Verdict
    blame: Blame | None
    checked: Checked
    findings: tuple[Finding, ...]
    not_run: tuple[NotRun, ...]
    rates: tuple[Rate, ...] = ()
    metrics: tuple[Metric, ...] = ()
    evals: tuple[EvalResult, ...] = ()
    fidelity: Fidelity | None = None
    source_fidelity: Fidelity | None = None
    limits: Limits | None = None
    transcripts_path: Path | None = None
    flips_path: Path | None = None


def check_saved_answers(path: Path, recipe_name: str) -> tuple[Result, list[LineReport]]:
    judge = choose_judge(Store(home_folder()), load_recipe(recipe_name).gate)
    lines = check_transcripts(path.expanduser(), judge)
    return make_result(Checked(name=path.name), _report_on_transcripts(lines).adding(judge.notes)), lines


def _report_on_transcripts(lines: Sequence[LineReport]) -> GateReport:
    """Summarize the lines' reports in one finding per kind of fault, however many lines have it."""
    found: dict[str, list[tuple[int, Finding]]] = defaultdict(list)
    for line in lines:
        for finding in line.findings:
            found[finding.check].append((line.line, finding))
    findings = []
    for (number, first), *rest in found.values():
        message = f"In {len(rest) + 1:,} of {len(lines):,} lines. Line {number}: {first.message}"
        findings.append(first.model_copy(update={"message": message}))
    unseen = not_run(
        (*FILE_CHECKS, "load", *FIDELITY_CHECKS, "rates"),
        "This check needs to run the model, and transcripts contain only its saved answers.",
    )
    why = "To find whether the source, the file or the server is at fault, run `quantship check FILE --source SOURCE`."
    return assign_blame(report_of([*findings, *unseen]), "unknown", why)


def make_result(checked: Checked, report: GateReport, home: Path | None = None) -> Result:
    """Build the result of `quantship check` from a report. The transcripts and flips are saved in `home`."""

    def save(records: Sequence[Frozen], suffix: str) -> Path | None:
        if not (home and records):
            return None
        lines = as_lines(records).decode()
        name = re.sub(r"[^\w.-]+", "-", checked.name)[-100:]
        path = home / "checks" / f"{name}-{sha256_json(lines)[:12]}{suffix}"
        write_atomically(path, lines)
        return path

    order = ("error", "warning", "info")
    return Result(
        verdict="pass" if report.passed else "fail",
        blame=first_stage(report.findings),
        checked=checked,
        findings=tuple(sorted(report.findings, key=lambda finding: order.index(finding.severity))),
        transcripts_path=save(report.transcripts, ".jsonl"),
        flips_path=save(report.flips, "-flips.jsonl"),
        **{
            name: getattr(report, name)
            for name in ("not_run", "rates", "metrics", "evals", "fidelity", "source_fidelity", "limits")
        },
    )
