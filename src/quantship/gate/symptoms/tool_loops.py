"""An agent that keeps calling tools and learns nothing new."""

import re
from collections import Counter, defaultdict, deque
from typing import NamedTuple

from quantship.gate.symptoms.symptom import Symptom, excerpt
from quantship.gate.symptoms.tool_calls import Call

# Calls in a row that bring nothing new: a retry or two is healthy.
_MOST_REPEATS = 2
# Waiting for a job, or trying other words or numbers that all fail alike, may take longer.
_MOST_TRIES = 7
_REMEMBERED_CALLS = 12
_SAME_RANGE = 0.6
_SAME_WORDS = 0.6
_NUMBER = re.compile(r"\d+")
_WORD = re.compile(r"\w+")
_RANGE = re.compile(r"(?<![\w.:-])L?(\d{1,9}) ?(?:[,:-]|\.\.) ?L?(\d{1,9})(?![\d.:-])")
_START = re.compile(r"start|from|offset|begin|first|skip|^line(?:_?n\w+)?$")
_END = re.compile(r"(?:^|_|line)end|^to(?:_|$)|stop|last|until")
_SIZE = re.compile(r"limit|count|length|size|num|max|lines")
_WAITING = re.compile(r"\b(?:pending|running|queued|in.progress|processing|waiting|not (?:yet )?ready|starting)\b")
_FAILURE = re.compile(
    r"error|fail|not found|no (?:such|match|result)|denied|invalid|end of file|^\W*$|\[\]|\b0 (?:match|result)"
)


class _Seen(NamedTuple):
    call: Call
    frame: str
    """The call without its numbers."""
    lines: tuple[int, int] | None
    """The range that it reads, or twice the position that it reads from."""


class _Stale(NamedTuple):
    call: Call
    subject: str
    """What came back: the call itself, or the frame that it drifts in."""
    description: str
    is_patient: bool = False


class Progress:
    """Follows a session call by call. Anything new, such as an edit between two runs of the tests, starts it afresh."""

    def __init__(self) -> None:
        self._results: dict[str, set[str | None]] = defaultdict(set)
        self._recent: deque[_Seen] = deque(maxlen=_REMEMBERED_CALLS)
        self._streak: deque[_Stale] = deque(maxlen=_MOST_TRIES + 1)
        self._turns: Counter[str] = Counter()

    def add(self, call: Call) -> Symptom | None:
        seen = _Seen(call, _NUMBER.sub("0", str(call)), _lines(call))
        stale = self._repeat(seen) or self._drift(seen)
        self._results[str(call)].add(call.result)
        self._recent.append(seen)
        if not stale:
            self._streak.clear()
            self._turns.clear()
            return None
        self._streak.append(stale)
        patience = _MOST_TRIES if any(entry.is_patient for entry in self._streak) else _MOST_REPEATS
        self._turns[stale.subject] += 1
        # Looking at several things a second time is no cycle yet.
        if len(self._streak) <= patience or self._turns[stale.subject] < 2:
            return None
        description = "tool calls that go round in a cycle" if len(self._turns) > 1 else stale.description
        return Symptom(
            "tool_loop", description, excerpt(", ".join(str(entry.call)[:98] for entry in list(self._streak)[-2:]))
        )

    def _repeat(self, seen: _Seen) -> _Stale | None:
        call = seen.call
        results = self._results[str(call)]
        # Of a call that has no result yet, expect the only one that it has ever had.
        if call.result in results or (call.result is None and len(results) == 1):
            result = call.result or next(iter(results)) or ""
            is_waiting = len(result) < 300 and bool(_WAITING.search(result.lower())) and "fail" not in result.lower()
            may_yet_work = call.result is None and bool(result) and bool(_FAILURE.search(result[:300].lower()))
            return _Stale(call, str(call), "a tool call that repeats", is_waiting or may_yet_work)
        return None

    def _drift(self, seen: _Seen) -> _Stale | None:
        call = seen.call
        others = [
            other for other in self._recent if other.call.name == call.name and other.call.spelling != call.spelling
        ]
        if any(other.frame == seen.frame and _reads_the_same(seen, other) for other in others):
            return _Stale(call, seen.frame, "a tool call that only drifts")
        # Many calls rightly get the same "ok".
        if call.result is not None and (len(call.result) > 200 or _FAILURE.search(call.result.lower())):
            alike = (other for other in others if other.call.result == call.result)
            if any(other.frame == seen.frame or _is_reworded(call, other.call) for other in alike):
                return _Stale(call, call.name, "a tool call that drifts to no effect", is_patient=True)
        return None


def _lines(call: Call) -> tuple[int, int] | None:
    given = (call.arguments or {}).items()
    numbers = {str(key).lower(): int(value) for key, value in given if str(value).isdecimal() and len(str(value)) < 12}

    def named(pattern: re.Pattern[str]) -> int | None:
        return next((value for key, value in numbers.items() if pattern.search(key)), None)

    start, end, size = named(_START), named(_END), named(_SIZE)
    if start is not None:
        return start, max(start, end if end is not None else start + (size or 0))
    # As in `sed -n 10,20p`, "10-20" or [10, 20].
    spelled = _RANGE.search(call.spelling) if len(call.spelling) < 300 else None
    return (int(spelled[1]), int(spelled[2])) if spelled and int(spelled[2]) - int(spelled[1]) >= 10 else None


def _reads_the_same(seen: _Seen, other: _Seen) -> bool:
    if not seen.lines or not other.lines or not _is_same_place(seen, other):
        return False
    (start, end), (other_start, other_end) = seen.lines, other.lines
    ours, theirs = (set((entry.call.result or "").splitlines()) for entry in (seen, other))
    shared = len(ours & theirs) / len(ours | theirs) if min(len(ours), len(theirs)) >= 5 else None
    if start == end:
        is_same_text = seen.call.result == other.call.result and len(seen.call.result or "") > 40
        return (is_same_text and abs(start - other_start) <= 20) or (shared or 0) >= _SAME_RANGE
    overlap = (min(end, other_end) - max(start, other_start)) / (max(end, other_end) - min(start, other_start))
    return overlap >= _SAME_RANGE and (shared is None or shared >= _SAME_RANGE / 2)


def _is_same_place(seen: _Seen, other: _Seen) -> bool:
    """The same lines of part1.log and of part2.log are not."""
    ours, theirs = (
        _RANGE.sub(
            "", " ".join(v for v in (entry.call.arguments or {}).values() if isinstance(v, str) and not v.isdecimal())
        )
        for entry in (seen, other)
    )
    return seen.lines != other.lines and sorted(ours.split()) == sorted(theirs.split())


def _is_reworded(call: Call, other: Call) -> bool:
    ours, theirs = (
        set(_WORD.findall(str(list((entry.arguments or {}).values()))[:500].lower())) for entry in (call, other)
    )
    return len(ours & theirs) >= _SAME_WORDS * max(min(len(ours), len(theirs)), 2)
