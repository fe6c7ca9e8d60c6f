"""The refusal of a goal that no layout meets."""

import math

from quantship.errors import InputError
from quantship.tuning.goal import Bits, Fit, goal_of
from quantship.variant.names import TUNED


def out_of_reach(variant: str, model: str, smallest_bytes: int, smallest_bits: float) -> InputError:
    """Its figures are rounded up, so that they can be asked for."""
    unit, name = (1e9, "GB") if smallest_bytes >= 1e9 else (1e6, "MB")
    digits = 2 if unit == 1e9 or smallest_bytes < 1e7 else 1
    size = f"{math.ceil(smallest_bytes / unit * 10**digits) / 10**digits:g}{name}"
    bits, goal = f"{math.ceil(100 * smallest_bits) / 100:g}bpw", goal_of(variant)
    cause = f"{variant} cannot be reached: the smallest tuned file of {model} has {size}, or {bits}."
    if isinstance(goal, Fit):
        return InputError(
            f"{cause} It does not fit.", "Name more GPUs or a shorter context; `quantship fit` shows the need."
        )
    return InputError(cause, f"Ask for {TUNED}{bits if isinstance(goal, Bits) else size} or more, or for a stock type.")
