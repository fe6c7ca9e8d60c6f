"""Whether one rate of failure is higher than another by more than chance, and by enough to matter."""

import math
from typing import Literal

Standing = Literal["no worse", "unclear", "worse"]
_Z = 1.96
# One-sided. It is strict because a file is tested for many kinds of fault, and looked at again as samples are added.
_SIGNIFICANCE = 0.01


def interval(failed: int, samples: int) -> tuple[float, float]:
    """Wilson's, at 95%."""
    centre = failed + _Z**2 / 2
    spread = _Z * math.sqrt(failed * (samples - failed) / samples + _Z**2 / 4)
    return max(0.0, (centre - spread) / (samples + _Z**2)), min(1.0, (centre + spread) / (samples + _Z**2))


def least_excess(failed: int, other_failed: int, samples: int) -> float:
    """The lower end of Newcombe's interval for the difference of two rates."""
    rate, other = failed / samples, other_failed / samples
    return rate - other - math.hypot(rate - interval(failed, samples)[0], interval(other_failed, samples)[1] - other)


def chance_of_at_least(failed: int, other_failed: int, samples: int) -> float:
    """Fisher's exact test: how often one of two equal models would get this many of the failures."""
    total = failed + other_failed
    ways = sum(math.comb(samples, count) * math.comb(samples, total - count) for count in range(failed, total + 1))
    return ways / math.comb(2 * samples, total)


def standing(failed: int, other_failed: int, samples: int, margin: float) -> Standing:
    """`margin` is the excess that a sound quant may have."""
    if failed - other_failed <= max(margin * samples, 1 if samples >= 16 else 0):
        return "no worse"
    is_certain = chance_of_at_least(failed, other_failed, samples) <= _SIGNIFICANCE
    return "worse" if is_certain and least_excess(failed, other_failed, samples) > margin else "unclear"
