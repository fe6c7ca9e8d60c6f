"""Lists the servers that a release would start, with the commands that their engines work out for them.

Only the servers that explain a failure, and the base model's of a fine-tune, are left out.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Literal

from quantship.api.engines import Engine
from quantship.api.estimates import FileSize, Forecast, count_parameters
from quantship.api.formats import Context
from quantship.api.serve import ServeCommand, ServeQuestion
from quantship.api.stages import Trial
from quantship.core.machine import CPU
from quantship.core.process import Job
from quantship.pipeline.plan import Plan
from quantship.recipe.profile import Profile
from quantship.recipe.variants import BASELINE
from quantship.registry import BASELINE_FORMAT, format_of, spec_of
from quantship.serving.client import Client
from quantship.serving.server import Needs, Server, Traits
from quantship.source.retrieval import read_retrieval
from quantship.source.source import Source
from quantship.source.tensors import NOT_THE_LANGUAGE_MODEL
from quantship.stages.behaviour.exercises import plan_exercises
from quantship.stages.measuring import compute_needs
from quantship.stages.speed.needs import choose_settings, prefer_gate_server, size_for_series, size_for_workloads
from quantship.stages.speed.points import plan_sweep
from quantship.stages.trial import Lineup

Purpose = Literal["gate", "benchmark"]
PROJECTOR = "PROJECTOR"
"""Stands for the path of the vision tower's file."""


@dataclass(frozen=True)
class PlannedServer:
    variant: str
    file: str
    """The name of the file in the forecast: the variant's own, its proxy's, or the one that stands in for BF16."""
    engine: str
    profile: str
    purpose: Purpose
    """The first part of the release that starts it."""
    command: ServeCommand
    is_proxy: bool
    is_required: bool
    """Whether the variant cannot pass without it."""

    def describe(self) -> dict[str, object]:
        """Return its entry in `plan --json`."""
        names = ("variant", "engine", "profile", "purpose", "is_proxy")
        flags = {"args": list(self.command.args), "env": dict(self.command.env)}
        return {name: getattr(self, name) for name in names} | flags


class _Sketch(Server):
    """A server without weights, which tells the gate and the benchmark enough for them to choose its capacity."""

    def __init__(self, engine: Engine, variant: str, target: str, question: ServeQuestion, drafts: Mapping[str, int]):
        super().__init__("", variant, question.profile, target)
        speculative = question.profile.speculative
        draft = speculative.draft if speculative else None
        self.engine, self.lossy_flags = engine.name, engine.lossy_flags
        self._engine, self._drafts = engine, drafts
        self._question = replace(question, draft=draft, draft_bytes=drafts.get(draft or "", 0))
        self._commands: dict[Needs, ServeCommand] = {}

    def command(self, needs: Needs) -> ServeCommand:
        if needs not in self._commands:
            self._commands[needs] = self._engine.plan_server(replace(self._question, needs=needs))
        return self._commands[needs]

    def traits(self) -> Traits:
        return self._engine.predict_traits(self._question.traits, self.profile)

    def has_room_for(self, needs: Needs) -> bool:
        return self._engine.predict_room(replace(self._question, needs=needs))

    def with_profile(self, profile: Profile) -> "_Sketch":
        return _Sketch(self._engine, self.variant, self.target, replace(self._question, profile=profile), self._drafts)

    def with_forced_thinking(self) -> "_Sketch | None":
        profile = self._engine.force_thinking(self.profile)
        return self.with_profile(profile) if profile else None

    def inputs(self) -> dict[str, object]:
        raise NotImplementedError

    def running(self, job: Job, needs: Needs) -> AbstractContextManager[Client]:
        raise NotImplementedError


@dataclass(frozen=True)
class ServerPlanner:
    plan: Plan
    forecast: Forecast
    sizes: Mapping[str, FileSize]
    drafts: Mapping[str, Source]
    context: Context

    def list_servers(self) -> list[PlannedServer]:
        """List each distinct command of each variant, in the order of their first start."""
        engines, servers = self.plan.engines, list[PlannedServer]()
        for engine in engines.with_baseline:
            file = self.plan.recipe.gate.reference if engine.loads(BASELINE_FORMAT) else BASELINE
            servers += self._list_for_file(engine, BASELINE, file)
        for variant in self.plan.variants.quants:
            format = format_of(variant)
            for engine in engines.loading(format):
                servers += self._list_for_file(engine, variant, variant)
            for engine in engines.loading(format.proxy_format) if format.proxy_format else ():
                servers += self._list_for_file(engine, variant, spec_of(variant).related_files[-1], is_proxy=True)
        return servers

    def _list_for_file(self, engine: Engine, variant: str, file: str, *, is_proxy: bool = False) -> list[PlannedServer]:
        plan, recipe, machine = self.plan, self.plan.recipe, self.forecast.machine
        target = CPU if engine.predict_backend(recipe, machine) == "cpu" else plan.engines.target
        lineup = Lineup(variant, target, engine.serving(recipe), "first" if is_proxy else plan.scope(variant))
        drafts = {name: source.weight_bytes for name, source in self.drafts.items()}
        first = _Sketch(engine, variant, target, self._ask(engine, file, is_proxy), drafts)
        may_fail = is_proxy and bool(plan.engines.loading(format_of(variant)))
        found: dict[object, PlannedServer] = {}
        for profile in lineup.profiles:
            trial = lineup.trial(first.with_profile(profile), first.with_profile)
            for purpose, server, needs in self._list_starts(trial, variant == file):
                assert isinstance(server, _Sketch)
                command = server.command(needs)
                is_required = profile.required and not may_fail and purpose == "gate" and server is trial.server
                found.setdefault(
                    (command.args, *command.env.items()),
                    PlannedServer(
                        variant, file, engine.name, server.profile.name, purpose, command, is_proxy, is_required
                    ),
                )
        return list(found.values())

    def _ask(self, engine: Engine, file: str, is_proxy: bool) -> ServeQuestion:
        forecast, recipe = self.forecast, self.plan.recipe
        traits, projector_bytes = replace(forecast.traits, retrieval=read_retrieval(forecast.source)), 0
        if engine.loads(BASELINE_FORMAT):  # its vision tower is a file of its own, which a proxy lacks
            traits = replace(traits, can_see=traits.can_see and recipe.gguf.projector and not is_proxy)
            tower = {name: shape for name, shape in forecast.shapes.items() if NOT_THE_LANGUAGE_MODEL.search(name)}
            projector_bytes = 2 * count_parameters(tower) * traits.can_see
        model = engine.predict_model(file, self.sizes[file], forecast, self.context)
        projector = PROJECTOR if projector_bytes else None
        return ServeQuestion(
            model,
            traits,
            Profile(),
            recipe,
            forecast.machine,
            None,
            projector=projector,
            projector_bytes=projector_bytes,
        )

    def _list_starts(self, trial: Trial, is_own_file: bool) -> Iterator[tuple[Purpose, Server, Needs]]:
        yield from (("gate", *start) for start in self._list_gate_starts(trial))
        yield from (("benchmark", *start) for start in self._list_timed_starts(trial, is_own_file))

    def _list_gate_starts(self, trial: Trial) -> Iterator[tuple[Server, Needs]]:
        server, gate = trial.server, self.plan.recipe.gate
        yield server, compute_needs(server, gate, pictures=True)
        yield server, compute_needs(server, gate)
        if server.traits().retrieval or gate.depth == "static":
            return
        if trial.plain:
            yield trial.plain, compute_needs(trial.plain, gate)
        elif trial.variant == BASELINE and gate.reaches("standard") and (exact := server.without_lossy_flags()):
            yield exact, compute_needs(exact, gate)
        forces = any(exercise.thinking == "forced" for exercise in plan_exercises(server.traits(), gate)[0])
        if forces and (forced := server.with_forced_thinking()):
            yield forced, compute_needs(forced, gate, pictures=True)

    def _list_timed_starts(self, trial: Trial, is_own_file: bool) -> Iterator[tuple[Server, Needs]]:
        server, recipe = trial.server, self.plan.recipe
        is_substitute = trial.variant == BASELINE and not is_own_file
        if server.traits().retrieval or recipe.gate.depth == "static" or is_substitute:
            return
        settings = choose_settings(trial, recipe, is_swept=is_own_file and trial.variant in self.plan.variants.names)
        sweep, usual = plan_sweep(server, settings), compute_needs(server, recipe.gate)
        wanted = [sweep.headline.needs]
        for series in (sweep.lengths, sweep.streams):
            wanted += [size_for_series(server, shape, series) for shape in series if shape != sweep.headline]
        if trial.plain or trial.is_plain_of_another:
            wanted.append(size_for_workloads(server, settings))
        yield from ((server, prefer_gate_server(server, needs, usual)) for needs in wanted)
        if plain := trial.plain:
            yield plain, prefer_gate_server(plain, size_for_workloads(plain, settings), usual)
