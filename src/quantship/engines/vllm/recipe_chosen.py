"""Puts the flags that quantship chose for the passing runs into the terms of a recipe, for vllm-recipe.yaml."""

from collections.abc import Iterable, Iterator, Sequence

from quantship.api.manifest import Manifest, RunEntry
from quantship.api.usage import format_command
from quantship.engines.vllm.parsers import PARSER_FLAGS
from quantship.engines.vllm.sizing import SEQUENCES, spell_out
from quantship.recipe.profile import Profile, split_options
from quantship.recipe.serve import EngineServing, Override

Option = tuple[str, ...]


def add_chosen_flags(serving: EngineServing, runs: Sequence[RunEntry]) -> EngineServing:
    """Add the parsers for all hardware, and the sizes only for the hardware that they were chosen for."""
    # An override would win over a feature or a mode that sets the same flag.
    parts = [*serving.features.values(), *serving.speculative.values()]
    taken = {word.partition("=")[0] for part in parts for word in spell_out(Profile(args=part.args)).args}
    base: dict[str, Option] = {}
    overrides, first_on = [], dict[str, list[Option]]()
    for run in sorted(runs, key=lambda run: run.profile.speculative is not None):
        if not (chosen := run.profile.chosen):
            continue
        options, mode = split_options(chosen.args), run.profile.speculative and run.profile.speculative.mode
        # vLLM's own limit on sequences stops a model with Mamba layers on any GPU, so ours is the better default.
        base = {words[0]: words for words in options if words[0] in (*PARSER_FLAGS, SEQUENCES)} | base
        sizes = [words for words in options if words[0] not in PARSER_FLAGS]
        if run.target not in first_on:
            first_on[run.target] = sizes = [words for words in sizes if words[0] not in taken]
            overrides.append(Override.model_construct(targets=(run.target,), args=_join(sizes), env=chosen.env))
        elif mode and (other := [words for words in sizes if words not in first_on[run.target]]):
            overrides.append(Override.model_construct(targets=(run.target,), speculative=(mode,), args=_join(other)))
    return serving.model_copy(
        update={"args": (*_join(base.values()), *serving.args), "overrides": (*serving.overrides, *overrides)}
    )


def describe_chosen_flags(runs: Sequence[RunEntry], manifest: Manifest) -> Iterator[str]:
    """State each run's flags, since the format has no place for some hardware, or for sizes that differ by feature."""
    for run in runs:
        if chosen := run.profile.chosen:
            flags = format_command([], Profile(args=chosen.args, env=chosen.env)).removeprefix("env ")
            gpus = manifest.machine_of(run).gpus
            where = f"{run.target} ({gpus[0].name})" if gpus else run.target
            yield f"On {where}, the profile {run.profile.name} passed with these further flags: `{flags}`."


def _join(options: Iterable[Option]) -> tuple[str, ...]:
    return tuple(word for words in options for word in words)
