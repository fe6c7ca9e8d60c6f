"""Builds each serving profile's flags from the recipe: base, features, speculation, then overrides. Later ones win."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from quantship.core.models import Frozen
from quantship.recipe.fields import Environment, Options, Private, Word
from quantship.recipe.serve import DEFAULT_PROFILE, EngineServing, Flags, Override, ProfileSettings
from quantship.recipe.variants import canonical_name, remove_tuning

_FLAG = re.compile(r"--?[A-Za-z]")


class Speculative(Frozen):
    """A profile's speculative decoding settings."""

    mode: str
    """The mode's name in the recipe."""
    method: str
    tokens: int
    draft: Annotated[str, Private] | None = None
    options: Options = Field(default_factory=dict)

    def vllm_args(self, model: str | None = None, revision: str | None = None) -> tuple[str, str]:
        """Return vLLM's --speculative-config. `model` and `revision` replace the recipe's draft if given."""
        if model is None and self.draft:
            model, _, revision = self.draft.partition("@")
        config = {"method": self.method, "model": model, "revision": revision, "num_speculative_tokens": self.tokens}
        return "--speculative-config", json.dumps({key: value for key, value in config.items() if value} | self.options)


class Chosen(Frozen):
    """The settings that an engine added to a profile, for one model on one machine."""

    args: tuple[Word, ...] = ()
    env: Environment = Field(default_factory=dict)
    replaces: tuple[Word, ...] = Field(default=(), exclude_if=lambda words: not words)
    """The profile's first flags, if they are only a default and `args` take their place."""
    is_retry: bool = Field(default=False, exclude_if=lambda is_retry: not is_retry)
    """Whether the server failed to start with the first choice."""


class Profile(Frozen):
    """One way to serve a variant: its flags, its environment and its speculative decoding."""

    name: str = DEFAULT_PROFILE
    required: bool = True
    features: tuple[str, ...] = ()
    args: tuple[Word, ...] = ()
    """The engine's flags, without those for speculative decoding, which need the draft's path."""
    env: Environment = Field(default_factory=dict)
    speculative: Speculative | None = None
    chosen: Chosen | None = Field(default=None, exclude_if=lambda chosen: chosen is None)
    """The part of `args` and `env` that is not from the recipe."""

    def with_chosen(self, chosen: Chosen | None) -> "Profile":
        """Add an engine's settings. They come first, so that the recipe's win."""
        if not chosen or chosen == Chosen():
            return self
        args = (*chosen.args, *self.args[len(chosen.replaces) :])
        return self.model_copy(update={"args": args, "env": chosen.env | self.env, "chosen": chosen})

    def as_written(self) -> "Profile":
        """Return the profile as the recipe has it, without the engine's additions."""
        if not (chosen := self.chosen):
            return self
        env = {name: value for name, value in self.env.items() if name not in chosen.env}
        args = (*chosen.replaces, *self.args[len(chosen.args) :])
        return self.model_copy(update={"args": args, "env": env, "chosen": None})

    def value_of(self, *flags: str) -> str | None:
        """Return the last value given to any of these flags, as `--flag value` or `--flag=value`."""
        value = None
        for word, following in zip(self.args, (*self.args[1:], ""), strict=False):
            flag, equals, attached = word.partition("=")
            if flag.replace("_", "-") in flags:
                value = attached if equals else following
        return value

    def number_of(self, *flags: str) -> int | None:
        """Parse a flag's number as vLLM does: 1k is 1000, and 1K is 1024. Return None if it is unset or `auto`."""
        match = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", self.value_of(*flags) or "")
        units = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
        return int(float(match[1]) * units[match[2]]) if match else None

    def parallel_sizes(self) -> tuple[int, ...]:
        """Return vLLM's tensor-, pipeline- and data-parallel sizes."""
        kinds = ("tensor", "pipeline", "data")
        return tuple(self.number_of(f"--{kind}-parallel-size", f"-{kind[0]}p") or 1 for kind in kinds)

    def local_files(self) -> list[Path]:
        words = [*(word.partition("=")[2] if word.startswith("-") else word for word in self.args), *self.env.values()]
        return [Path(word) for word in words if word.startswith("/") and os.path.isfile(word)]  # noqa: PTH113

    def public(self) -> "Profile":
        """Return the profile without local folders and credentials."""
        return Profile.model_validate(self.model_dump(mode="json", context={"public": True}))

    def inputs(self) -> dict[str, object]:
        """Return the settings that affect the server, as step inputs. The draft is keyed separately, by its hash."""
        ignored: dict[str, Any] = dict.fromkeys(("name", "required", "features", "chosen"), True)
        ignored["speculative"] = {"mode", "draft"}
        return self.model_dump(mode="json", exclude=ignored, exclude_defaults=True)


def profiles_for(serving: EngineServing, variant: str, target: str | None) -> Iterator[Profile]:
    """Yield a variant's profiles. The first is never speculative. If `target` is None, skip per-target overrides."""
    for name, settings in serving.all_profiles.items():
        mode = serving.speculative.get(settings.speculative or "")
        if mode is None or _includes(mode.variants, variant):
            yield resolve(serving, name, settings, variant, target)


def without_speculation(serving: EngineServing, profile: Profile, variant: str, target: str | None) -> Profile:
    """Return a profile's counterpart without speculative decoding, to compare the answers of the two."""
    name = f"{profile.name}-plain"
    return resolve(serving, name, ProfileSettings(features=profile.features), variant, target)


def resolve(serving: EngineServing, name: str, settings: ProfileSettings, variant: str, target: str | None) -> Profile:
    features = tuple(serving.features) if settings.features is None else settings.features
    mode = serving.speculative.get(settings.speculative or "")
    overrides = [override for override in serving.overrides if applies(override, variant, target, settings.speculative)]
    parts: list[Flags] = [serving, *map(serving.features.__getitem__, features), *filter(None, [mode]), *overrides]
    speculative = None
    if mode and settings.speculative:
        options = mode.options | {key: value for override in overrides for key, value in override.options.items()}
        speculative = Speculative(
            mode=settings.speculative, method=mode.method, tokens=mode.tokens, draft=mode.draft, options=options
        )
    return Profile(
        name=name,
        required=settings.required,
        features=features,
        args=tuple(word for part in parts for word in part.args),
        env={key: value for part in parts for key, value in part.env.items()},
        speculative=speculative,
    )


def applies(override: Override, variant: str, target: str | None, mode: str | None) -> bool:
    return (
        _includes(override.variants, variant)
        and (not override.targets or target in override.targets)
        and (not override.speculative or mode in override.speculative)
    )


def _includes(variants: tuple[str, ...], variant: str) -> bool:
    return not variants or not {variant, remove_tuning(variant)}.isdisjoint(map(canonical_name, variants))


def split_options(words: Iterable[str]) -> list[tuple[str, ...]]:
    """Group a command line into flags, each with its values."""
    options: list[tuple[str, ...]] = []
    for word in words:
        if options and not _FLAG.match(word):
            options[-1] += (word,)
        else:
            options.append((word,))
    return options
