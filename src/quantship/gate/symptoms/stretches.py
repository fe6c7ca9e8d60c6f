"""Finds where in a text the evidence gathers, so that a healthy start or end cannot dilute it."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float64]


def stretches(scores: Scores, least: float) -> Iterator[tuple[int, int, float]]:
    """Start, end and sum of each stretch whose scores add up to `least` or more. They do not overlap."""
    totals = np.zeros(len(scores) + 1)
    scores.cumsum(out=totals[1:])
    heights = totals - np.minimum.accumulate(totals)
    if heights.max() < least:
        return
    starts = np.flatnonzero(heights == 0)
    ends = np.append(starts[1:], len(heights))
    for index in np.flatnonzero(np.maximum.reduceat(heights, starts) >= least):
        start = int(starts[index])
        end = start + int(heights[start : ends[index]].argmax())
        yield start, end, float(heights[end])


def clusters(positions: Sequence[int], count: int, within: int) -> Iterator[tuple[int, int]]:
    """First and last of each `count` positions that lie close together. They do not overlap."""
    index = 0
    while index + count <= len(positions):
        first, last = positions[index], positions[index + count - 1]
        if last - first <= within:
            yield first, last
            index += count
        else:
            index += 1
