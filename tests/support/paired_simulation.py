"""Simulates a variant's flips on several tasks, and runs the gate's own test on them, with its early looks."""

from collections import Counter
from functools import cache

import numpy as np

from quantship.stages.evals.paired import NonInferiority, Paired

BASELINE_SCORE = 0.6


@cache
def decide(test, n, lost, gained):
    return test.decide(Paired(n, BASELINE_SCORE * n, lost, gained), is_early=n < test.items)


def simulate(sizes, flip_rate, difference, margin, runs, stop_early=True):
    """The share of runs in which any task fails, and the shares of verdicts, items run and intervals that cover."""
    rng, totals = np.random.default_rng(0), Counter()
    rates = [(flip_rate - difference) / 2, (flip_rate + difference) / 2, 1 - flip_rate]
    tests = [NonInferiority(size, margin, len(sizes), stop_early) for size in sizes]
    for _ in range(runs):
        verdicts = []
        for test in tests:
            counts = np.cumsum([rng.multinomial(more, rates) for more in np.diff([0, *test.looks])], axis=0).tolist()
            for n, (lost, gained, _) in zip(test.looks, counts, strict=True):
                verdict, (low, high) = decide(test, n, lost, gained)
                if verdict != "inconclusive":
                    break
            verdicts.append(verdict)
            totals.update({verdict: 1 / len(tests), "covered": (low <= difference <= high) / len(tests)})
            totals["items"] += n / sum(sizes)
        totals["rejected"] += "fail" in verdicts
    return {name: totals[name] / runs for name in ("rejected", "pass", "fail", "inconclusive", "covered", "items")}
