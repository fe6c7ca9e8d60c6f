"""Lays our profiles out in the order of vLLM's recipe format.

There, hardware comes before the features; here, overrides come after them and win. So a feature or a mode says
again those flags of the overrides that its own would otherwise beat.
"""

import graphlib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from quantship.profile.options import split_options
from quantship.profile.profile import Profile, applies
from quantship.recipe.serve import EngineServing, Flags, Override

_TENSOR_PARALLEL = ("-tp", "--tensor-parallel-size")


@dataclass(frozen=True)
class Parts:
    """For one variant. A `target` of None is a machine that no override names."""

    serving: EngineServing
    variant: str

    def base(self) -> Flags:
        return _joined([self.serving, *self._overrides(None)])

    def for_hardware(self, target: str) -> Flags:
        """From the target's first override on, so that a later one for every machine still wins."""
        overrides = itertools.dropwhile(lambda override: not override.targets, self._overrides(target))
        return _joined(list(overrides))

    def for_feature(self, name: str, target: str | None) -> Flags:
        feature = self.serving.features[name]
        return _joined([feature, *(_clashing(override, feature) for override in self._overrides(target))])

    def for_mode(self, name: str, target: str | None) -> Flags:
        """Without the speculative JSON."""
        own, overrides = self.serving.speculative[name], self._overrides(target, name)
        added = _joined([own, *(override for override in overrides if override.speculative)])
        return _joined([own, *(each if each.speculative else _clashing(each, added) for each in overrides)])

    def tensor_parallel(self, target: str | None) -> int | None:
        options = split_options(_joined([self.serving, *self._overrides(target)]).args)
        sizes = ["=".join(words).rpartition("=")[2] for words in options if _flag(words[0]) in _TENSOR_PARALLEL]
        return int(sizes[-1]) if sizes and sizes[-1].isdigit() else None

    def feature_order(self, profiles: Sequence[Profile]) -> list[str]:
        """The features that the profiles use, in an order that each of them agrees with, if there is one."""
        used = [name for name in self.serving.features if any(name in profile.features for profile in profiles)]
        sorter = graphlib.TopologicalSorter[str](dict.fromkeys(used, ()))
        for profile in profiles:
            for earlier, later in itertools.pairwise(profile.features):
                sorter.add(later, earlier)
        try:
            return list(sorter.static_order())
        except graphlib.CycleError:
            return used

    def _overrides(self, target: str | None, mode: str | None = None) -> list[Override]:
        return [override for override in self.serving.overrides if applies(override, self.variant, target, mode)]


def _joined(parts: Sequence[Flags]) -> Flags:
    """Of a flag that is given twice, the last."""
    options: dict[str, tuple[str, ...]] = {}
    for words in (words for part in parts for words in split_options(part.args)):
        options.pop(words[0], None)
        options[words[0]] = words
    env = {name: value for part in parts for name, value in part.env.items()}
    return Flags.model_construct(args=tuple(itertools.chain(*options.values())), env=env)


def _clashing(override: Flags, other: Flags) -> Flags:
    settings = {_setting(words[0]) for words in split_options(other.args)}

    def clashes(word: str) -> bool:
        # Only vLLM knows what a short flag stands for.
        return _setting(word) in settings or any(not each.startswith("--") for each in (word, *settings) if settings)

    args = tuple(word for words in split_options(override.args) if clashes(words[0]) for word in words)
    return Flags.model_construct(
        args=args, env={name: value for name, value in override.env.items() if name in other.env}
    )


def _flag(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")


def _setting(word: str) -> str:
    """The same for a flag and its opposite."""
    return re.sub(r"^--(no-)?((en|dis)able-)?", "--", _flag(word))
