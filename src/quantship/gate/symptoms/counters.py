"""A text that ends in one frame again and again, with numbers that do nothing but count up."""

import re
from typing import NamedTuple

from quantship.gate.symptoms.floods import periodic_run

_FEWEST_COPIES = 20
_SHORTEST = 520
_TAIL = 16_000
_PROBES = (24, 120)
_NUMBER = re.compile(r"[0-9]{1,18}")
_LETTER = re.compile(r"[^\W\d]")


class Counting(NamedTuple):
    text: str
    frame: str
    """Two copies, with 00 for each number."""
    copies: float


def counting_end(text: str) -> Counting | None:
    # The token limit may have cut the last number.
    tail = text[-_TAIL:].rstrip().rstrip("0123456789")
    if len(tail) < _SHORTEST or not all(part.search(tail, len(tail) - 300) for part in (_NUMBER, _LETTER)):
        return None
    masked = _NUMBER.sub("00", tail)
    for size in _PROBES:
        position = masked.rfind(masked[-size:], 0, len(masked) - 1)
        if position < 0:
            continue
        run = periodic_run(masked, position, len(masked) - size - position)
        slots = masked.count("00", run.start, run.end) / run.copies
        if run.copies < _FEWEST_COPIES or slots < 0.5:
            continue
        numbers = list(_NUMBER.finditer(tail))[-masked.count("00", run.start, run.end) :]
        values = [int(number[0]) for number in numbers]
        # In a table of results, each column has a step of its own.
        steps = {second - first for first, second in zip(values[1:], values[1 + round(slots) :], strict=False)} - {0}
        if len(steps) == 1 and min(steps) > 0:
            return Counting(tail[numbers[0].start() :], masked[run.end - 2 * run.period : run.end], run.copies)
    return None
