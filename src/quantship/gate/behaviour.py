"""Judges a file's answers beside the baseline's answers to the same probes."""

import math
from collections.abc import Callable, Iterator, Sequence

from quantship.gate import text
from quantship.gate.answers import load_probes
from quantship.gate.report import Answer, Finding

# One-sided. With no probe that only the baseline fails, it takes six that only the variant fails.
_SIGNIFICANCE = 0.02
_MOST_BASELINE_FLOODS = 0.25
_MOST_BASELINE_EMPTY = 0.5


def judge_answers(answers: Sequence[Answer], baseline: Sequence[Answer] | None) -> list[Finding]:
    """`baseline` is None when the answers are the baseline's own."""
    findings = [*_refusals(answers), *_garbage(answers)]
    floods, empty, loops = (_failing(answers, test) for test in (_floods, _is_empty, _loops))
    if baseline is None:
        # Small models do some of this unquantized, and their quants are not to blame for it.
        findings += _of_baseline("flood", "are floods", floods, answers, _MOST_BASELINE_FLOODS)
        findings += _of_baseline("empty", "are empty", empty, answers, _MOST_BASELINE_EMPTY)
        findings += _of_baseline("loop", "loop", loops, answers, most=1)
        return findings
    excused = _failing(baseline, _floods)
    if new := [answer for probe, answer in floods.items() if probe not in excused]:
        findings.append(Finding(check="flood", severity="error", message=_summary("are floods", new, answers)))
    findings += _beyond_baseline("empty", "are empty", empty, _failing(baseline, _is_empty), answers)
    findings += _beyond_baseline("loop", "loop", loops, _failing(baseline, _loops), answers)
    return findings


def chance_of_at_least(worse: int, better: int) -> float:
    """The sign test: how often a fair coin would give the variant this many of the probes that differ."""
    differing = worse + better
    return sum(math.comb(differing, count) for count in range(worse, differing + 1)) / (1 << differing)


def _floods(answer: Answer) -> bool:
    return text.is_flood(answer.text, answer.tokens)


def _is_empty(answer: Answer) -> bool:
    return not answer.error and not answer.text.strip()


def _loops(answer: Answer) -> bool:
    return text.is_loop(answer.text)


def _failing(answers: Sequence[Answer], test: Callable[[Answer], bool]) -> dict[str, Answer]:
    return {answer.probe: answer for answer in answers if test(answer)}


def _refusals(answers: Sequence[Answer]) -> Iterator[Finding]:
    if refused := [answer for answer in answers if answer.error]:
        message = f"The server failed {len(refused)} of {len(answers)} requests. {refused[0].probe}: {refused[0].error}"
        yield Finding(check="answer", severity="error", message=message)


def _garbage(answers: Sequence[Answer]) -> Iterator[Finding]:
    kinds = [(answer, text.garbage(answer.text, load_probes()[answer.probe].prose)) for answer in answers]
    if found := [(answer, kind) for answer, kind in kinds if kind]:
        summary = _summary(f"are garbage ({found[0][1]})", [answer for answer, _ in found], answers)
        yield Finding(check="garbage", severity="error", message=summary)


def _of_baseline(
    check: str, verb: str, failing: dict[str, Answer], answers: Sequence[Answer], most: float
) -> Iterator[Finding]:
    if failing:
        yield Finding(
            check=check,
            severity="error" if len(failing) > most * len(answers) else "info",
            message=_summary(verb, list(failing.values()), answers),
        )


def _beyond_baseline(
    check: str, verb: str, failing: dict[str, Answer], baseline: dict[str, Answer], answers: Sequence[Answer]
) -> Iterator[Finding]:
    worse, better = failing.keys() - baseline.keys(), baseline.keys() - failing.keys()
    if len(worse) > len(better):
        is_certain = chance_of_at_least(len(worse), len(better)) <= _SIGNIFICANCE
        against = f"{verb}, against the baseline's {len(baseline)}{'' if is_certain else ', which may be chance'}"
        new_first = sorted(failing.values(), key=lambda answer: answer.probe not in worse)
        yield Finding(
            check=check, severity="error" if is_certain else "warning", message=_summary(against, new_first, answers)
        )


def _summary(verb: str, failing: Sequence[Answer], answers: Sequence[Answer]) -> str:
    first = failing[0]
    return f"{len(failing)} of {len(answers)} answers {verb}. The answer to {first.probe} ends: {first.text[-100:]!r}"
