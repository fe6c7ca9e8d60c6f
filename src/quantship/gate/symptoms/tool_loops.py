"""An agent that keeps calling tools and learns nothing new."""

from collections import Counter, defaultdict, deque
from typing import NamedTuple

from quantship.gate.symptoms.symptom import Symptom, excerpt
from quantship.gate.symptoms.tool_calls import Call
from quantship.gate.symptoms.tool_results import is_failure, is_nothing, is_waiting, without_noise
from quantship.gate.symptoms.tool_steps import Step

# Calls in a row that bring nothing new: a retry or two is healthy.
_MOST_REPEATS = 2
# Waiting for a job, or trying other words or numbers that all fail alike, may take longer.
_MOST_TRIES = 7
# A key that is pressed again moves something, though the tool says only "ok". So does a job whose clock runs.
_MOST_MOVES = 24
_REMEMBERED_CALLS = 12
# Among the remembered calls, with other reading in between.
_MOST_DRIFTS = 4
_DRIFT = "a tool call that only drifts"


class _Stale(NamedTuple):
    call: Call
    subject: str
    """What came back: the call itself, or the tool or file that it drifts in."""
    description: str
    patience: int = _MOST_REPEATS


class Progress:
    """Follows a session call by call. Anything new, such as an edit between two runs of the tests, starts it afresh."""

    def __init__(self) -> None:
        self._results: dict[str, set[str | None]] = defaultdict(set)
        self._recent: deque[Step] = deque(maxlen=_REMEMBERED_CALLS)
        self._streak: deque[_Stale] = deque(maxlen=_MOST_MOVES + 1)
        self._turns: Counter[str] = Counter()
        self._drifts: deque[_Stale | None] = deque(maxlen=_REMEMBERED_CALLS)

    def add(self, call: Call) -> Symptom | None:
        step = Step(call)
        stale = self._repeat(step) or self._drift(step)
        self._results[step.key].add(call.result)
        self._recent.append(step)
        self._drifts.append(stale if stale and stale.description == _DRIFT else None)
        if stale:
            return self._in_a_row(stale) or self._on_and_off(stale)
        # A note to itself teaches the agent nothing, and reading changes nothing.
        if not step.is_note:
            self._streak.clear()
            self._turns.clear()
            if not step.reads:
                self._drifts.clear()
        return None

    def _in_a_row(self, stale: _Stale) -> Symptom | None:
        self._streak.append(stale)
        self._turns[stale.subject] += 1
        # Looking at several things a second time is no cycle yet.
        if len(self._streak) <= max(entry.patience for entry in self._streak) or self._turns[stale.subject] < 2:
            return None
        description = "tool calls that go round in a cycle" if len(self._turns) > 1 else stale.description
        return _symptom(description, [entry.call for entry in self._streak])

    def _on_and_off(self, stale: _Stale) -> Symptom | None:
        drifts = [entry.call for entry in self._drifts if entry and entry.subject == stale.subject]
        return _symptom(_DRIFT, drifts) if len(drifts) > _MOST_DRIFTS else None

    def _repeat(self, step: Step) -> _Stale | None:
        call = step.call
        results = self._results[step.key]
        # Of a call that has no result yet, expect the only one that it has ever had.
        is_exact = call.result in results or (call.result is None and len(results) == 1)
        if not is_exact and not self._differs_in_noise(step):
            return None
        result = call.result or next(iter(results)) or ""
        has_failed = is_failure(result)
        if not has_failed and ((step.moves and len(result) <= 80) or (not is_exact and is_waiting(result))):
            patience = _MOST_MOVES
        else:
            may_yet_work = call.result is None and bool(result) and (has_failed or is_nothing(result))
            # A benchmark is run again for the very duration that is noise elsewhere.
            may_measure = not is_exact and not has_failed
            patience = _MOST_TRIES if step.polls or is_waiting(result) or may_yet_work or may_measure else _MOST_REPEATS
        return _Stale(call, step.key, "a tool call that repeats", patience)

    def _differs_in_noise(self, step: Step) -> bool:
        last = next((other.call.result for other in reversed(self._recent) if other.key == step.key), None)
        if not last or not step.call.result:
            return False
        gist = without_noise(step.call.result)
        return any(map(str.isalpha, gist)) and gist == without_noise(last)

    def _drift(self, step: Step) -> _Stale | None:
        call = step.call
        others = [other for other in self._recent if other.call.name == call.name and other.key != step.key]
        if any(map(step.reads_the_same, others)):
            return _Stale(call, step.target, _DRIFT)
        if call.result is None or not others:
            return None
        # Many calls rightly get the same "ok", and many commands print nothing.
        if is_failure(call.result):
            alike = [other for other in others if other.call.result is not None and other.message == step.message]
        elif len(call.result) > 200 or (step.reads and is_nothing(call.result)):
            alike = [other for other in others if other.call.result == call.result]
        else:
            return None
        is_silent = not call.result.strip()
        if any(other.frame == step.frame or (not is_silent and step.is_reworded(other)) for other in alike):
            return _Stale(call, call.name, "a tool call that drifts to no effect", _MOST_TRIES)
        return None


def _symptom(description: str, calls: list[Call]) -> Symptom:
    return Symptom("tool_loop", description, excerpt(", ".join(str(call)[:98] for call in calls[-2:])))
