"""Solves a multiple-choice knapsack: one option from each group, at the least cost within some limits."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from quantship.core.process import Job

Option = Sequence[float]
"""One option of the knapsack problem: its cost, followed by how much of each limit it uses."""
_PROBLEM, _CHOICE = "knapsack.json", "choice.json"
# The solver's tolerances are absolute, so each limit is rescaled to _SCALE. If a solution still exceeds a limit, the
# solver is run again with the next safety margin.
_SCALE, _MARGINS = 1e6, (0, 1e-6, 1e-4)
_SOLVER = {"mip_rel_gap": 1e-3, "node_limit": 2000}


def solve_in_subprocess(job: Job, groups: Sequence[Sequence[Option]], limits: Sequence[float]) -> list[int] | None:
    """Run `solve` in a child process. Return the chosen index in each group, or None if the limits cannot be met."""
    (job.folder / _PROBLEM).write_text(json.dumps([groups, limits]))
    job.run("the knapsack's solver", [sys.executable, "-P", "-m", __name__], env={"OPENBLAS_NUM_THREADS": "1"})
    choice: list[int] | None = json.loads((job.folder / _CHOICE).read_bytes())
    for name in (_PROBLEM, _CHOICE):
        (job.folder / name).unlink()
    return choice


def solve(groups: Sequence[Sequence[Option]], limits: Sequence[float]) -> list[int] | None:
    import numpy as np
    from scipy.optimize import Bounds, LinearConstraint, milp
    from scipy.sparse import csr_array

    counts = [len(group) for group in groups]
    owners, starts = np.repeat(range(len(groups)), counts), np.cumsum([0, *counts[:-1]])
    options = np.array([option for group in groups for option in group], float)
    # Subtract each group's minimum, so that constant terms do not swamp the solver's tolerances.
    least = np.minimum.reduceat(options, starts)
    options, rooms = options - least[owners], np.array(limits) - least.sum(0)[1:]
    if (rooms < 0).any():
        return None
    typical = np.median(options[options[:, 0] > 0, 0]) if options[:, 0].any() else 1
    costs, uses = np.minimum(options[:, 0] / typical * 1e3, 1e12), options[:, 1:].T
    one_each = LinearConstraint(csr_array((np.ones(len(owners)), (owners, range(len(owners))))), 1, 1)
    is_possible, scales = (options[:, 1:] <= rooms).all(1), _SCALE / np.maximum(rooms, 1e-30)[:, None]
    for margin in _MARGINS:
        within = LinearConstraint(uses * is_possible * scales, ub=_SCALE * (1 - margin))
        bounds, constraints = Bounds(0, is_possible), [one_each, within]
        result = milp(costs, integrality=1, bounds=bounds, constraints=constraints, options=dict(_SOLVER))
        if result.x is None:
            return None
        chosen = np.flatnonzero(result.x > 0.5)
        if (uses[:, chosen].sum(1) <= rooms).all():
            return [int(position) for position in chosen - starts]
    return None


if __name__ == "__main__":
    Path(_CHOICE).write_text(json.dumps(solve(*json.loads(Path(_PROBLEM).read_bytes()))))
