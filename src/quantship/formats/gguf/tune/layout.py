"""Chooses each tensor's type by solving a multiple-choice knapsack over size and estimated KL divergence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import starmap

from quantship.core.process import Job
from quantship.formats.gguf.tune.choices import Layout, TypeChoices
from quantship.formats.gguf.tune.sensitivity import Sensitivity
from quantship.formats.tuning.knapsack import solve_in_subprocess


@dataclass(frozen=True)
class LayoutSolver:
    """Finds the best layout (a type for each tensor) under a limit on size or on KL divergence."""

    job: Job
    choices: TypeChoices
    sensitivity: Sensitivity

    def best_within(self, size: int, most_decode_cost: float | None = None) -> Layout:
        """Minimize KL divergence within `size` bytes of tensor data. The speed limit is dropped if it cannot be met."""
        choices, damage = self.choices, self.sensitivity.of
        fixed = choices.data_bytes(choices.smallest) - sum(starmap(choices.tensor_bytes, choices.smallest.items()))
        layout = None
        if most_decode_cost:
            layout = self._solve([damage, choices.tensor_bytes, choices.decode_cost], [size - fixed, most_decode_cost])
        return layout or self._solve([damage, choices.tensor_bytes], [size - fixed]) or choices.smallest

    def smallest_under(self, damage: float) -> Layout:
        return self._solve([self.choices.tensor_bytes, self.sensitivity.of], [damage]) or self.choices.largest

    def _solve(self, measures: Sequence[Callable[[str, str], float]], limits: Sequence[float]) -> Layout | None:
        """Minimize the first measure of (tensor, type), while each of the others stays within its limit."""
        options = self.choices.options.items()
        groups = [[[measure(name, kind) for measure in measures] for kind in kinds] for name, kinds in options]
        if not (choice := solve_in_subprocess(self.job, groups, limits)):
            return None
        return {name: kinds[position] for (name, kinds), position in zip(options, choice, strict=True)}
