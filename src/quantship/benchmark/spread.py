"""Repeats a measurement until its interval is tight, and sums the rounds up."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from quantship.benchmark.speed import Latency
from quantship.recipe.benchmark import BenchmarkSettings

T = TypeVar("T")
# Student's t at 97.5%, from one degree of freedom on.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


def error_of(values: Sequence[float]) -> float:
    freedom = len(values) - 1
    factor = _T[freedom - 1] if freedom <= len(_T) else 1.96 + 2.6 / freedom
    return factor * statistics.stdev(values) / math.sqrt(len(values))


def is_tight(series: Iterable[Sequence[float]], precision: float) -> bool:
    return all(error_of(values) <= precision * statistics.fmean(values) for values in series)


def repeated(
    measure: Callable[[], T], figures: Callable[[T], Sequence[float]], least: int, settings: BenchmarkSettings
) -> tuple[list[T], bool]:
    """The rounds, and whether every figure's interval is tight."""
    began = time.perf_counter()
    rounds = [measure() for _ in range(least)]
    while not (tight := is_tight(zip(*map(figures, rounds), strict=True), settings.precision)):
        would_take_s = (time.perf_counter() - began) * (1 + 1 / len(rounds))
        if len(rounds) >= settings.most_repeats or would_take_s > settings.max_seconds:
            break
        rounds.append(measure())
    return rounds, tight


def latency_of(seconds: Iterable[float]) -> Latency:
    p50, p99 = np.percentile(list(seconds), [50, 99]) * 1000
    return Latency(p50_ms=p50, p99_ms=p99)
