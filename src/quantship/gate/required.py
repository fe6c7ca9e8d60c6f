"""What a recipe insists on. A required check that did not run is no pass."""

from collections.abc import Collection, Iterable, Iterator

from quantship.gate.report import Finding, NotRun

NOT_SCORED = NotRun(check="fidelity", reason="No engine compared its logits with the source's.")


def unmet_checks(not_run: Iterable[NotRun], required: Collection[str]) -> Iterator[Finding]:
    for check, reason in {note.check: note.reason for note in not_run if note.check in required}.items():
        yield _unmet(f"The recipe requires the check {check}, which did not run. {reason}")


def unmet_targets(passed_on: Collection[str], required: Iterable[str]) -> Iterator[Finding]:
    if missing := [target for target in required if target not in passed_on]:
        yield _unmet(f"The recipe requires a pass on {', '.join(missing)}. Run the release there.")


def _unmet(message: str) -> Finding:
    return Finding(check="required", severity="error", message=message, blame="unknown")
