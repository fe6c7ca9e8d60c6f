"""Tests whether a variant's score is at most a margin below its baseline's, from the items on which they differ.

The interval is Tango's score interval for paired proportions. A fractional score counts as that fraction of a flip,
which overstates the variance, and so errs on the safe side.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

from quantship.api.evals import EvalVerdict

_TAIL = 0.025
_EARLY_SHARE = 0.1  # of the error rate, for all early looks together; the last look keeps the rest
_FIRST_LOOK = 128
_MOST_ITEMS_NEEDED = 1_000_000


class Paired(NamedTuple):
    n: float
    baseline: float
    """The sum of the baseline's scores."""
    lost: float
    gained: float

    @classmethod
    def of(cls, scores: Iterable[tuple[float, float]]) -> "Paired":
        """Count from the baseline's and the variant's score on each item."""
        pairs = list(scores)
        lost, gained = sum(max(old - new, 0) for old, new in pairs), sum(max(new - old, 0) for old, new in pairs)
        return cls(len(pairs), sum(old for old, _ in pairs), lost, gained)

    @property
    def difference(self) -> float:
        return (self.gained - self.lost) / self.n

    def compute_interval(self, tail: float) -> tuple[float, float]:
        z = NormalDist().inv_cdf(1 - tail)
        return self._find_bound(-1, z), self._find_bound(1, z)

    def _find_bound(self, outside: float, z: float) -> float:
        inside = self.difference
        for _ in range(40):
            middle = (inside + outside) / 2
            if self._rules_out(middle, z):
                outside = middle
            else:
                inside = middle
        return outside

    def _rules_out(self, difference: float, z: float) -> bool:
        # The likeliest rate of lost items, given this true difference, is the root of a quadratic.
        n, lost, gained = self.n, self.lost, self.gained
        b, c = (2 * n - gained + lost) * difference - gained - lost, -lost * difference * (1 - difference)
        lost_rate = (math.sqrt(max(b * b - 8 * n * c, 0)) - b) / (4 * n)
        variance = n * (2 * lost_rate + difference * (1 - difference))
        return (gained - lost - n * difference) ** 2 > z * z * variance


@dataclass(frozen=True)
class NonInferiority:
    """The test of one task, which may look at the results several times."""

    items: int
    margin: float
    tasks: int
    """The number of tasks that can reject the variant."""
    stop_early: bool

    @property
    def looks(self) -> list[int]:
        """The numbers of items after which the test is made. Stopping after two thirds would save too little."""
        doublings = (_FIRST_LOOK << power for power in range(self.items.bit_length()))
        return [*(n for n in doublings if self.stop_early and 3 * n <= 2 * self.items), self.items]

    def decide(self, paired: Paired, *, is_early: bool) -> tuple[EvalVerdict, tuple[float, float]]:
        """Return the verdict, and an interval that covers the true difference at every look in 95% of runs."""
        early_looks, tail = len(self.looks) - 1, _TAIL
        if early_looks:
            tail *= _EARLY_SHARE / early_looks if is_early else 1 - _EARLY_SHARE
        low, high = interval = paired.compute_interval(tail)
        if self.is_too_hard(paired):
            return "inconclusive", interval
        if low > -self.margin:
            return "pass", interval
        # The second condition keeps many tasks with a small margin from adding up to a false rejection.
        if high < -self.margin and paired.compute_interval(tail / self.tasks)[1] < 0:
            return "fail", interval
        return "inconclusive", interval

    def is_too_hard(self, paired: Paired) -> bool:
        """Whether the baseline scores so low that even a score of 0 would be within the margin."""
        return paired.baseline <= self.margin * paired.n

    def count_items_needed(self, paired: Paired) -> int | None:
        """Estimate the items in all that would settle the test, if they flipped at the same rates."""
        # Half a flip more each way, since a few items without one do not mean that the rest have none.
        paired, n = paired._replace(lost=paired.lost + 0.5, gained=paired.gained + 0.5), paired.n
        while (n := math.ceil(1.05 * n)) <= _MOST_ITEMS_NEEDED:
            larger = NonInferiority(n, self.margin, self.tasks, self.stop_early)
            if larger.decide(Paired(*(count * n / paired.n for count in paired)), is_early=False)[0] != "inconclusive":
                step = 10 ** max(len(str(n)) - 2, 0)
                return int(math.ceil(n / step) * step)
        return None
