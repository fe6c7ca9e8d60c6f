"""How the static checks word their findings."""

from collections.abc import Iterator, Sequence

from quantship.errors import Severity
from quantship.gate.report import Blame, Finding

CONVERT_AGAIN = "Convert and quantize it again from the source."
_SUBJECTS_SHOWN = 3
_LONGEST_QUOTE = 60


def grouped(
    check: str,
    problem: str,
    subjects: Sequence[str],
    next_step: str = "",
    severity: Severity = "error",
    blame: Blame | None = None,
) -> Iterator[Finding]:
    """One finding for all the subjects, and none if there are none."""
    if subjects:
        rest = f" and {len(subjects) - _SUBJECTS_SHOWN:,} more" if len(subjects) > _SUBJECTS_SHOWN else ""
        message = f"{problem}: {', '.join(subjects[:_SUBJECTS_SHOWN])}{rest}. {next_step}".strip()
        yield Finding(check=check, severity=severity, message=message, blame=blame)


def shown(value: object) -> str:
    """A value from a file, which may be anything."""
    if value is None:
        return "absent"
    text = f"{value:.7g}" if isinstance(value, float) else repr(value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}…"


def differs(key: str, ours: object, theirs: object) -> str:
    return f"{key} is {shown(ours)} (source: {shown(theirs)})"
