"""Chooses each tensor's type."""

from dataclasses import dataclass

from quantship.process import Job
from quantship.tuning import knapsack
from quantship.tuning.menu import Layout, Menu, data_bytes, padded_bytes
from quantship.tuning.sensitivity import Sensitivity


@dataclass(frozen=True)
class Chooser:
    job: Job
    menu: Menu
    sensitivity: Sensitivity

    def best_within(self, size: int, most_decode_cost: float | None = None) -> Layout:
        """`size` is without the header. The limit on speed gives way where it cannot be kept."""
        menu = self.menu
        room = size - data_bytes(menu.gguf(menu.smallest)) + sum(self._bytes(*each) for each in menu.smallest.items())
        groups = [
            [(self.sensitivity.of(name, kind), self._bytes(name, kind), menu.decode_cost(name, kind)) for kind in kinds]
            for name, kinds in menu.options.items()
        ]
        choice = knapsack.choose(self.job, groups, [room, most_decode_cost]) if most_decode_cost else None
        choice = choice or knapsack.choose(self.job, [[option[:2] for option in group] for group in groups], [room])
        return self._layout(choice) if choice else menu.smallest

    def smallest_under(self, damage: float) -> Layout:
        groups = [
            [(self._bytes(name, kind), self.sensitivity.of(name, kind)) for kind in kinds]
            for name, kinds in self.menu.options.items()
        ]
        choice = knapsack.choose(self.job, groups, [damage])
        return self._layout(choice) if choice else self.menu.largest

    def damage(self, layout: Layout) -> float:
        return sum(self.sensitivity.of(*each) for each in layout.items())

    def _bytes(self, name: str, type_name: str) -> int:
        return padded_bytes(self.menu.tensor(name, type_name))

    def _layout(self, choice: list[int]) -> Layout:
        return {
            name: kinds[position] for (name, kinds), position in zip(self.menu.options.items(), choice, strict=True)
        }
