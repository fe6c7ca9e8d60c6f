"""What went wrong in a release, what was not checked, and what it was made with, in words."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from quantship.card.table import ordered
from quantship.gate.report import errors_in
from quantship.manifest.model import Manifest, Provenance, VariantEntry
from quantship.target.machine import Machine


@dataclass(frozen=True)
class Remark:
    subject: str
    text: str


def waived(manifest: Manifest) -> Iterator[Remark]:
    for entry in (entry for entry in manifest.released if entry.waivers):
        reasons = " ".join(dict.fromkeys(waiver.reason for waiver in entry.waivers))
        yield Remark(entry.name, f"{_errors(entry)} The publisher's reason: {reasons}")


def rejected(manifest: Manifest) -> Iterator[Remark]:
    for entry in (entry for entry in ordered(manifest) if not entry.released and entry.standing != "pass"):
        blame = f", blame: {entry.blame}" if entry.blame and not entry.withdrawn else ""
        yield Remark(f"{entry.name} ({entry.standing}{blame})", entry.withdrawn or _errors(entry))
    yield from (Remark(f"{skipped.name} (skipped)", skipped.reason) for skipped in manifest.skipped)


def cautions(manifest: Manifest) -> Iterator[Remark]:
    """What several files share is said once."""
    names = defaultdict(list)
    for entry in (entry for entry in ordered(manifest) if entry.released):
        for issue in entry.known_issues:
            where = f"in {issue.engine} on {issue.target} with the profile {issue.profile}"
            names[f"Fails {where}: {issue.message}"].append(entry.name)
        for finding in (finding for finding in entry.findings if finding.severity == "warning"):
            if not any(finding.message.endswith(issue.message) for issue in entry.known_issues):
                names[finding.message].append(entry.name)
    return (Remark(", ".join(dict.fromkeys(shared_by)), message) for message, shared_by in names.items())


def not_checked(manifest: Manifest) -> Iterator[Remark]:
    names: dict[str, list[str]] = defaultdict(list)
    checks: dict[str, list[str]] = defaultdict(list)
    for entry in manifest.released:
        for note in entry.not_run:
            names[note.reason].append(entry.name)
            checks[note.reason].append(note.check.replace("_", " "))
    for reason, shared_by in names.items():
        only = "" if len(set(shared_by)) == len(manifest.released) else f" ({', '.join(dict.fromkeys(shared_by))})"
        yield Remark(", ".join(dict.fromkeys(checks[reason])) + only, reason)
    measured = dict.fromkeys(run.target for entry in manifest.released for run in entry.runs)
    meant = f", and not on {', '.join(manifest.targets_not_measured)}" if manifest.targets_not_measured else ""
    if measured:
        yield Remark("other hardware", f"The files were run on {', '.join(measured)} only{meant}.")
    yield Remark("task benchmarks", "The gate compares with the source model; it does not score that model's skills.")


def made_with(made: Provenance) -> Iterator[Remark]:
    texts = {"Calibration": made.calibration, "Evaluation": made.evaluation}
    versions = (f"{name} {version}" for name, version in made.tools.items() if not name.endswith("sha256"))
    yield Remark("Tools", "; ".join(versions) or "unknown")
    yield from (Remark(purpose, f"{text.origin}, {text.tokens:,} tokens") for purpose, text in texts.items() if text)
    yield Remark("Gate", f"{made.recipe.get('gate', {}).get('depth', 'quick')} depth")
    yield Remark("Machine", _described(made.machine))


def other_machines(manifest: Manifest) -> Iterator[Remark]:
    machines = {run.target: run.machine for entry in manifest.variants for run in entry.runs if run.machine}
    return (Remark(f"Machine for {target}", _described(machine)) for target, machine in machines.items())


def _described(machine: Machine) -> str:
    gpus = "".join(f", {gpu.name}" for gpu in machine.gpus)
    return f"{machine.cpu}, {machine.cores} core{'s' * (machine.cores != 1)}{gpus}"


def _errors(entry: VariantEntry) -> str:
    return " ".join(f"Failed {error.check}: {error.message}" for error in errors_in(entry.findings))
