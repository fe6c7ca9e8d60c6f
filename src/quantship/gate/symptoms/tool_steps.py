"""What a call does and which lines it reads, and whether two calls read nearly the same."""

import functools
import re

from quantship.gate.symptoms.tool_calls import Call
from quantship.gate.symptoms.tool_results import lines_of, without_echo

_SAME_RANGE = 0.6
_SAME_LINES = 0.7
_SAME_WORDS = 0.6
_FEWEST_LINES = 5
_LONGEST_VALUES = 500
# Not the number in a name, such as part2.log.
_FREE_NUMBER = re.compile(r"(?<![\w.])(?:-[A-Za-z]|L)?\d+(?!\d|\.[a-z])")
_NUMBER = re.compile(r"\d+")
_WORD = re.compile(r"\w+")
_NAME_PART = re.compile(r"[A-Z]?[a-z]+")
_PATH = re.compile(r"[\w./-]+")
_RANGE = re.compile(r"(?<![\w.-])(?<!\d:)L?(\d{1,9}) ?(?:[,:-]|\.\.) ?L?(\d{1,9})(?![\d.:-])")
_START = re.compile(r"start|from|offset|begin|first|skip|^line(?:_?n\w+)?$")
_END = re.compile(r"(?:^|_|line)end|^to(?:_|$)|stop|last|until")
_SIZE = re.compile(r"limit|count|length|size|num|max|lines")
_COMMENT = re.compile(r"explanation|description|reason(?:ing)?|thoughts?|justification|rationale|purpose|intent|why")
_COMMAND = re.compile(r"command|cmd|action")
_READS = re.compile(r"\b(?:read|view|open|show|cat|sed|awk|head|tail|nl|grep|rg|search|find|ls|list|get|fetch)\b")
_WRITES = re.compile(r"\bsed -i| >>? ?[\w/]|\btee\b|-delete|-exec|xargs")
_NOTES = re.compile(r"\b(?:think|thinking|thought|sequentialthinking|reflect|todos?|plan|scratchpad)\b")
_MOVES = re.compile(r"\b(?:press|key|keypress|click|tap|scroll|swipe|move|step|next|turn|increment|undo|roll)\b")
_POLLS = re.compile(r"\b(?:poll|wait|sleep)\b")


class Step:
    """A call, without what the model says about it."""

    def __init__(self, call: Call) -> None:
        self.call = call
        name = " ".join(_NAME_PART.findall(call.name)).lower() or call.name.lower()
        command = " ".join(value[:_LONGEST_VALUES] for key, value in call.values if _COMMAND.fullmatch(key))
        self.reads = bool(_READS.search(f"{name} {command}")) and not _WRITES.search(command)
        self.is_note = bool(_NOTES.search(name))
        self.moves = bool(_MOVES.search(f"{name} {command[:20]}")) and not self.reads and "file" not in name
        self.polls = bool(_POLLS.search(f"{name} {command}"))
        # Elsewhere, a description may be the very thing that is saved.
        has_comments = self.reads or bool(command)
        self.values = [(key, value) for key, value in call.values if not (has_comments and _COMMENT.fullmatch(key))]
        self.key = str(call) if call.arguments is None else f"{call.name}{self.values}"
        self.frame = _NUMBER.sub("0", self.key)
        self._words = " ".join(value for _, value in self.values)

    def reads_the_same(self, other: "Step") -> bool:
        """Nearly the same lines of the same file, by their numbers or else by their text."""
        if self._range and other._range:
            return self.frame == other.frame and self._place == other._place and self._overlaps(other)
        is_same_file = self._place == other._place or (bool(self._paths) and self._paths == other._paths)
        if not (self.reads and other.reads and is_same_file) or (self._shared(other) or 0) < _SAME_LINES:
            return False
        # Two records of one form differ line by line. A window on one text slides or grows.
        in_place = sum(map(str.__eq__, self._lines, other._lines))
        if len(self._lines) == len(other._lines) and in_place > len(self._lines) / 2:
            return False
        return bool(self._paths) or self._line_set <= other._line_set or self._line_set >= other._line_set

    def is_reworded(self, other: "Step") -> bool:
        ours, theirs = (set(_WORD.findall(step._words[:_LONGEST_VALUES].lower())) for step in (self, other))
        return ours == theirs or len(ours & theirs) >= _SAME_WORDS * max(min(len(ours), len(theirs)), 2)

    @functools.cached_property
    def message(self) -> str:
        return without_echo(self.call)

    @property
    def target(self) -> str:
        return f"{self.call.name}{sorted(self._paths) or self._place}"

    def _overlaps(self, other: "Step") -> bool:
        if not self._range or not other._range or self._range == other._range:
            return False
        (start, end), (other_start, other_end) = self._range, other._range
        shared = self._shared(other)
        if start == end:
            is_same_text = self.call.result == other.call.result and len(self.call.result or "") > 40
            return (is_same_text and abs(start - other_start) <= 20) or (shared or 0) >= _SAME_RANGE
        overlap = (min(end, other_end) - max(start, other_start)) / (max(end, other_end) - min(start, other_start))
        if shared is not None:
            return overlap >= _SAME_RANGE and shared >= _SAME_RANGE / 2
        # Sums over ranges that overlap are each a new fact.
        is_a_file = self.reads and (bool(self._paths) or "line" in self.key)
        is_known = self.call.result is not None and other.call.result is not None
        return overlap >= _SAME_RANGE and (is_a_file or not is_known or self.message == other.message)

    def _shared(self, other: "Step") -> float | None:
        ours, theirs = self._line_set, other._line_set
        if min(len(ours), len(theirs)) < _FEWEST_LINES:
            return None
        both = len(ours & theirs)
        return both / (len(ours) + len(theirs) - both)

    @functools.cached_property
    def _lines(self) -> list[str]:
        return lines_of(self.call.result or "")

    @functools.cached_property
    def _line_set(self) -> set[str]:
        return set(self._lines)

    @functools.cached_property
    def _place(self) -> list[str]:
        return sorted(_FREE_NUMBER.sub("", _RANGE.sub("", self._words)).split())

    @functools.cached_property
    def _paths(self) -> set[str]:
        words = _PATH.findall(self._words[:_LONGEST_VALUES])
        named = {value for key, value in self.values if key in ("path", "file", "file_path", "filename")}
        return {word for word in words if "/" in word or re.search(r"\w\.[a-z]", word)} or named

    @functools.cached_property
    def _range(self) -> tuple[int, int] | None:
        """The lines that it reads, or twice the position that it reads from."""
        numbers = {key: int(value) for key, value in self.values if value.isdecimal() and len(value) < 12}

        def named(pattern: re.Pattern[str]) -> int | None:
            return next((value for key, value in numbers.items() if pattern.search(key)), None)

        start, end, size = named(_START), named(_END), named(_SIZE)
        if start is not None:
            return start, max(start, end if end is not None else start + (size or 0))
        # As in `sed -n 10,20p`, a.py:10-20 or [10, 20].
        spelled = _RANGE.search(self._words) if len(self._words) < 300 else None
        return (int(spelled[1]), int(spelled[2])) if spelled and int(spelled[2]) - int(spelled[1]) >= 10 else None
