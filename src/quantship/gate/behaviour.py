"""Judges a file's answers beside the baseline's answers to the same probes."""

import math
from collections.abc import Callable, Iterator, Sequence

from quantship.gate import text
from quantship.gate.answers import load_probes
from quantship.gate.report import Answer, Finding

Failing = dict[str, Answer]
"""By probe."""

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
    if baseline_floods := _failing(baseline, _floods):
        # A model that floods unquantized does so on other prompts after the slightest change.
        findings += _beyond_chance("flood", "are floods", floods, baseline_floods, answers)
    else:
        findings += _new("flood", "are floods", floods, baseline_floods, answers, tolerated=0)
    # One early stop can be the sampler's doing.
    findings += _new("empty", "are empty", empty, _failing(baseline, _is_empty), answers, tolerated=1)
    findings += _beyond_chance("loop", "loop", loops, _failing(baseline, _loops), answers)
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


def _failing(answers: Sequence[Answer], test: Callable[[Answer], bool]) -> Failing:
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


def _of_baseline(check: str, verb: str, failing: Failing, answers: Sequence[Answer], most: float) -> Iterator[Finding]:
    if failing:
        yield Finding(
            check=check,
            severity="error" if len(failing) > most * len(answers) else "info",
            message=_summary(verb, list(failing.values()), answers),
        )


def _new(
    check: str, verb: str, failing: Failing, baseline: Failing, answers: Sequence[Answer], tolerated: int
) -> Iterator[Finding]:
    if new := [answer for probe, answer in failing.items() if probe not in baseline]:
        message = _summary(f"{verb} where the baseline's are not", new, answers)
        yield Finding(check=check, severity="error" if len(new) > tolerated else "warning", message=message)


def _beyond_chance(
    check: str, verb: str, failing: Failing, baseline: Failing, answers: Sequence[Answer]
) -> Iterator[Finding]:
    worse, better = failing.keys() - baseline.keys(), baseline.keys() - failing.keys()
    if len(worse) > len(better):
        is_certain = chance_of_at_least(len(worse), len(better)) <= _SIGNIFICANCE
        verb += f", against the baseline's {len(baseline)}{'' if is_certain else ', which may be chance'}"
        message = _summary(verb, sorted(failing.values(), key=lambda answer: answer.probe not in worse), answers)
        yield Finding(check=check, severity="error" if is_certain else "warning", message=message)


def _summary(verb: str, failing: Sequence[Answer], answers: Sequence[Answer]) -> str:
    first = failing[0]
    return f"{len(failing)} of {len(answers)} answers {verb}. The answer to {first.probe} ends: {first.text[-100:]!r}"
