"""Serves each variant in the engines that load it, with each profile: first the gate, then the benchmark.

A crash ends one run, and is recorded in that run's result. The only file that is built here is a proxy: a copy of a
variant in another format, such as NVFP4 as a GGUF, for an engine that cannot load the original.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from quantship.api.artifact import Artifact
from quantship.api.emulation import Emulation
from quantship.api.engines import Engine, Weights
from quantship.api.fidelity import Control, HasControls, Reference
from quantship.api.findings import Notes, NotRun
from quantship.api.formats import Context, Format
from quantship.api.source_entry import SourceEntry
from quantship.api.stages import Baseline, Origin, Trial
from quantship.core.errors import ToolError, UnsupportedError
from quantship.core.machine import CPU
from quantship.core.toolchain import Toolchain
from quantship.core.unexpected import to_quantship_error
from quantship.manifest.history import History
from quantship.pipeline.base_model import find_base
from quantship.pipeline.build import load_checkpoint
from quantship.pipeline.outcome import Outcome, Run
from quantship.pipeline.plan import Engines, scope_of
from quantship.pipeline.retrieval import time_retrieval
from quantship.pipeline.unserved import explain_unserved, list_stand_ins, was_served
from quantship.recipe.profile import Profile
from quantship.recipe.variants import BASELINE
from quantship.registry import BASELINE_FORMAT, STAGES, engine_named, format_of_artifact
from quantship.serving.server import Server
from quantship.source.checkpoint import Checkpoint
from quantship.source.retrieval import task_of
from quantship.source.source import Source, resolve_source
from quantship.stages.behaviour.stage import BehaviourStage
from quantship.stages.gate import Gate
from quantship.stages.measuring import compute_needs
from quantship.stages.speed.benchmark import Benchmark, InvalidBenchmarkError
from quantship.stages.speed.limits import check_minimum_speed, check_slowdown
from quantship.stages.speed.needs import choose_settings
from quantship.stages.trial import Lineup, Scope

Baselines = Mapping[str, Mapping[tuple[str, ...], Baseline]]
"""The baselines that passed, by engine and by the features of their profile."""


@dataclass(frozen=True)
class Evaluation:
    """The settings and earlier results with which variants are evaluated."""

    context: Context
    engines: Engines
    released: tuple[str, ...]
    """The variants that were asked for. The baseline may be evaluated without being one of them."""
    baselines: Baselines = field(default_factory=dict)
    history: History | None = None
    drafts: Mapping[str, Source] = field(default_factory=dict)
    only_profile: str | None = None
    is_ours: bool = True
    """False for a file that someone else made, through a conversion that we did not see."""
    needed_exercises: frozenset[str] = frozenset()
    """The deferred exercises that the baselines' gates are to run after all."""

    @property
    def text_format(self) -> Format:
        """The format whose toolchain reads the source's tokenizer. `check` avoids one that only builds files."""
        format = self.engines.text_format
        return format if self.is_ours else format.proxy_format or format

    def make_gate(self) -> Gate:
        context, origin = self.context, None
        if context.checkpoint:
            format, allow_code = self.text_format, context.recipe.source.allow_code
            base, task = find_base(context, format), task_of(context.checkpoint.source)
            origin = Origin(context.checkpoint, lambda: format.toolchain(context), allow_code, base, task)
        return Gate(context.store, context.recipe.gate, origin, STAGES, context.recipe)

    def nearest_baseline(self, engine: str, profile: Profile) -> Baseline | None:
        if own := self.baselines.get(engine):
            first = next(iter(own.values()))
            nearest = own.get(profile.features) or first
            # Some stages measure only the first profile.
            return replace(nearest, measurements={**first.measurements, **nearest.measurements})
        # Another engine's answers can be compared, but its logits are on another scale.
        others = (baseline for by_features in self.baselines.values() for baseline in by_features.values())
        return next((replace(baseline, reference=None) for baseline in others), None)


@dataclass(frozen=True)
class Serving:
    """One variant in one engine, with the profiles that it is to be served with."""

    engine: str
    version: str
    lineup: Lineup
    make_server: Callable[[Profile, Checkpoint | None], Server]
    is_proxy: bool = False
    is_only_for_scale: bool = False
    unusable: tuple[str, ...] = ()
    """The profiles whose draft model needs the source, where there is none."""
    emulator: Callable[[Toolchain], Emulation] | None = None
    measure_control: Callable[[Reference], Control | NotRun | None] | None = None

    def profiles(self, only: str | None) -> list[Profile]:
        """List the profiles to serve, or the one named `only`. If the engine lacks that one, list its first."""
        profiles = [profile for profile in self.lineup.profiles if profile.name not in self.unusable]
        if not only:
            return profiles
        return [next((profile for profile in profiles if profile.name == only), profiles[0])]


TimeRun = Callable[[Evaluation, Run, Trial], Run]
"""`benchmark_run`, or a wrapper of it. Without one, nothing is timed."""


def evaluate_baseline(
    evaluation: Evaluation, outcome: Outcome, engines: Sequence[Engine], time_run: TimeRun | None = None
) -> tuple[Outcome, Baselines]:
    """Gate the unquantized model in each engine, and return what the variants are to be compared with."""
    for engine in (*engines, *list_stand_ins(evaluation.engines, outcome)):
        if weights := _baseline_weights(evaluation.context, engine):
            try:
                serving = plan_serving(evaluation, engine, BASELINE, weights)
            except Exception as error:
                outcome = replace(outcome, error=to_quantship_error(error))
                continue
            runs, evaluation = gate_profiles(evaluation, serving, time_run, as_baseline=True)
            outcome = replace(outcome, runs=outcome.runs + runs)
    return outcome, evaluation.baselines


def list_needed_exercises(evaluation: Evaluation) -> frozenset[str]:
    """List the exercises that a baseline deferred, and that a variant's verdict has depended on."""
    baselines = (baseline for by_features in evaluation.baselines.values() for baseline in by_features.values())
    behaviours = filter(None, (baseline.measurement_of(BehaviourStage) for baseline in baselines))
    return evaluation.needed_exercises.union(*(behaviour.cache.needed for behaviour in behaviours))


def evaluate_variant(evaluation: Evaluation, outcome: Outcome, time_run: TimeRun | None = None) -> Outcome:
    """Gate a built variant in every engine that loads it, and then its proxy, if its format has one."""
    try:
        for serving in servings_of(evaluation, outcome):
            is_only_for_scale = serving.is_proxy and outcome.scored_run is not None
            runs = gate_profiles(evaluation, replace(serving, is_only_for_scale=is_only_for_scale), time_run)[0]
            if is_only_for_scale:
                # The proxy then only puts the weights on the scale of the other variants, and decides nothing.
                runs = tuple(replace(run, profile=run.profile.model_copy(update={"required": False})) for run in runs)
            outcome = replace(outcome, runs=outcome.runs + runs).with_notes(
                NotRun(check="speculation", reason=f"The draft model of the profile {name} needs --source.")
                for name in serving.unusable
            )
    except (UnsupportedError, ToolError) as error:
        is_optional = bool(outcome.runs) and (isinstance(error, UnsupportedError) or outcome.scored_run is not None)
        if is_optional:
            return outcome.with_notes([NotRun(check="repack", reason=error.cause)])
        return replace(outcome, error=error)
    except Exception as error:
        return replace(outcome, error=to_quantship_error(error))
    return outcome


def servings_of(evaluation: Evaluation, outcome: Outcome) -> Iterator[Serving]:
    """Yield the variant for each engine that loads it, and then its proxy, if that can be scored or is needed."""
    artifact, context = outcome.artifact, evaluation.context
    assert artifact
    format = format_of_artifact(artifact)
    native, emulator = evaluation.engines.loading(format), _make_emulator(evaluation, artifact)
    for engine in native:
        serving = plan_serving(evaluation, engine, outcome.name, artifact, format.limit_bits(artifact))
        if isinstance(format, HasControls):
            measure = partial(format.measure_control, artifact, context, is_ours=evaluation.is_ours)
            serving = replace(serving, measure_control=measure)
        yield replace(serving, emulator=emulator)
    for engine in evaluation.engines.loading(format.proxy_format) if format.proxy_format else ():
        if not native or evaluation.baselines.get(engine.name):
            proxy, bits = format.make_proxy(artifact, context), format.limit_bits(artifact, as_proxy=True)
            scope: Scope = "plain" if evaluation.only_profile else "first"
            serving = plan_serving(evaluation, engine, outcome.name, proxy, bits, scope)
            yield replace(serving, is_proxy=True, emulator=emulator)


def _make_emulator(evaluation: Evaluation, artifact: Artifact) -> Callable[[Toolchain], Emulation] | None:
    """Give the emulator one reference for the runs in every engine, so that they share one stored result."""
    format = format_of_artifact(artifact)
    if not (emulate := format.make_emulator(artifact, evaluation.context)):
        return None
    engines = evaluation.engines.loading(format.proxy_format or format)
    baselines = (baseline for engine in engines for baseline in evaluation.baselines.get(engine.name, {}).values())
    reference = next((baseline.reference.file for baseline in baselines if baseline.reference), None)
    return lambda toolchain: emulate(toolchain, reference)


def plan_serving(
    evaluation: Evaluation,
    engine: Engine,
    variant: str,
    weights: Weights,
    limit_bits: float | None = None,
    scope: Scope | None = None,
) -> Serving:
    context = evaluation.context
    if not scope:
        scope = "plain" if evaluation.only_profile else scope_of(variant, evaluation.released, context.recipe)
    lineup = Lineup(variant, engine.target(context), engine.serving(context.recipe), scope, limit_bits)
    with_draft = (profile for profile in lineup.profiles if profile.speculative and profile.speculative.draft)
    needs_source = (profile.name for profile in with_draft if engine.draft_needs_source(profile))
    return Serving(
        engine.name,
        engine.version(context),
        lineup,
        lambda profile, draft: engine.server(weights, profile, context, draft),
        unusable=() if context.checkpoint else tuple(needs_source),
    )


def gate_profiles(
    evaluation: Evaluation, serving: Serving, time_run: TimeRun | None = None, *, as_baseline: bool = False
) -> tuple[tuple[Run, ...], Evaluation]:
    """Return a run for each profile, and the evaluation with any new baselines."""
    gate, runs, lineup = evaluation.make_gate(), list[Run](), serving.lineup
    for profile in serving.profiles(evaluation.only_profile):
        run, trial = Run(lineup.variant, serving.engine, serving.version, lineup.target, profile), None
        try:
            draft = _fetch_draft(evaluation, profile)
            trial = make_trial(evaluation, serving, profile, draft)
            run = replace(run, target=trial.server.target, draft=SourceEntry.of_checkpoint(draft) if draft else None)
            with trial.server.in_use():
                if as_baseline and not profile.speculative:
                    run, evaluation = _gate_baseline(evaluation, gate, run, trial)
                else:
                    run = replace(run, report=gate.variant(trial, evaluation.nearest_baseline(run.engine, profile)))
                if time_run and _is_worth_timing(evaluation, run):
                    run = time_run(evaluation, run, trial)
        except Exception as error:
            run = replace(run, error=to_quantship_error(error))
        runs.append(replace(run, profile=trial.server.served_profile) if trial else run)
        if not (runs[0].passed and was_served(runs[0])):
            break  # the other profiles would only end the same way
    return tuple(runs), evaluation


def make_trial(evaluation: Evaluation, serving: Serving, profile: Profile, draft: Checkpoint | None = None) -> Trial:
    trial = serving.lineup.trial(serving.make_server(profile, draft), lambda plain: serving.make_server(plain, None))
    if evaluation.only_profile:
        trial = replace(trial, another_profile_passed=False)
    if (corpus := evaluation.context.corpus) and serving.engine not in evaluation.engines.baselines:
        trial = replace(trial, source_text=corpus.evaluation)
    return replace(
        trial,
        is_ours=evaluation.is_ours,
        emulator=serving.emulator,
        measure_control=serving.measure_control,
        is_only_for_scale=serving.is_only_for_scale,
    )


def count_parallel_variants(evaluation: Evaluation, format: Format) -> int:
    """Count the variants of a format that this machine can gate at once, going by the baseline's size."""
    context, engines = evaluation.context, evaluation.engines.loading(format)
    if context.recipe.resources.low_disk or len(engines) != 1:
        return 1
    if not (weights := _baseline_weights(context, engines[0])):
        return 1
    serving = plan_serving(evaluation, engines[0], BASELINE, weights)
    server = serving.make_server(serving.lineup.profiles[0], None)
    count = engines[0].count_parallel_servers(server, compute_needs(server, context.recipe.gate, pictures=True))
    return min(count, context.recipe.resources.side_by_side or count)


def benchmark_run(evaluation: Evaluation, run: Run, trial: Trial) -> Run:
    """Time a run that has passed. After a crash, the run keeps the figures that were finished."""
    context = evaluation.context
    is_swept = trial.server.variant == run.variant in evaluation.released
    settings = choose_settings(trial, context.recipe, is_swept=is_swept)
    gate_needs = compute_needs(trial.server, context.recipe.gate)
    benchmark = Benchmark(context.store, trial.server, settings, gate_needs=gate_needs)
    if trial.server.traits().retrieval:
        return time_retrieval(run, trial.server, benchmark, context.recipe)
    try:
        with trial.server.in_use():
            is_timed = benchmark.run_for_release(is_released=run.variant in evaluation.released)
            if is_timed and trial.is_plain_of_another:
                with suppress(InvalidBenchmarkError):  # the speculative profile's run reports it
                    benchmark.workloads()
            if is_timed and trial.plain:
                benchmark.add_speculation(trial.server, trial.plain)
    except Exception as error:
        run = replace(run, error=to_quantship_error(error))
    if not run.report:
        return run
    return replace(run, speed=benchmark.speed, report=run.report.adding(benchmark.list_notes()))


def benchmark_variant(evaluation: Evaluation, outcome: Outcome) -> Outcome:
    """Time a variant that was gated beside others. A timing needs the whole machine, so it had to wait for them."""
    for run in [run for run in outcome.runs if _is_worth_timing(evaluation, run)]:
        try:
            engine = engine_named(run.engine)
            weights = _baseline_weights(evaluation.context, engine) if outcome.name == BASELINE else outcome.artifact
            assert weights
            serving = plan_serving(evaluation, engine, outcome.name, weights)
            trial = make_trial(evaluation, serving, run.profile.as_written(), _fetch_draft(evaluation, run.profile))
            outcome = outcome.with_run_replaced(run, benchmark_run(evaluation, run, trial))
        except Exception as error:
            outcome = outcome.with_run_replaced(run, replace(run, error=to_quantship_error(error)))
    return outcome


def apply_speed_limits(evaluation: Evaluation, outcome: Outcome) -> Outcome:
    """Compare the first run's speed with the recipe's minimum, and with the previous release's speed."""
    if not (outcome.runs and outcome.name in evaluation.released):
        return outcome
    run = outcome.runs[0]
    if not (run.report and run.speed):
        return outcome
    limits, earlier = evaluation.context.recipe.benchmark.limits_on(run.target), None
    if evaluation.history and limits.max_slowdown is not None:
        earlier = evaluation.history.find_speed(run.variant, (run.engine, run.target, run.profile.name), run.speed)
    notes: Notes = [*check_minimum_speed(run.speed, limits), *check_slowdown(run.speed, earlier, limits)]
    return outcome.with_run_replaced(run, replace(run, report=run.report.adding(notes)))


def _baseline_weights(context: Context, engine: Engine) -> Weights | None:
    """Return the weights that the engine serves as the baseline, or None if the conversion or its checks failed."""
    return context.reference if engine.loads(BASELINE_FORMAT) else context.checkpoint


def _gate_baseline(evaluation: Evaluation, gate: Gate, run: Run, trial: Trial) -> tuple[Run, Evaluation]:
    assert evaluation.context.corpus
    earlier = evaluation.history.find_baseline(run.engine, run.profile.name) if evaluation.history else None
    trial = replace(trial, is_ours=True, is_released=BASELINE in evaluation.released)
    trial = replace(trial, why_unserved=explain_unserved(trial, gate.settings))
    # `check` and the comparison with a previous release judge the source itself, and low-disk mode uploads a variant at
    # once. On a GPU, the answers cost less than loading the baseline again.
    is_only_for_comparison = evaluation.is_ours and BASELINE not in evaluation.released and not earlier
    if is_only_for_comparison and run.target == CPU and not evaluation.context.recipe.resources.low_disk:
        trial = replace(trial, needed_exercises=evaluation.needed_exercises)
    report, baseline = gate.baseline(trial, evaluation.context.corpus.evaluation, earlier)
    if baseline:
        in_engine = {**evaluation.baselines.get(run.engine, {}), run.profile.features: baseline}
        evaluation = replace(evaluation, baselines={**evaluation.baselines, run.engine: in_engine})
    return replace(run, report=report), evaluation


def _fetch_draft(evaluation: Evaluation, profile: Profile) -> Checkpoint | None:
    if not (name := profile.speculative and profile.speculative.draft):
        return None
    context = evaluation.context
    source = evaluation.drafts.get(name) or resolve_source(name, context.recipe.source)
    return load_checkpoint(context, source, evaluation.text_format)


def _is_worth_timing(evaluation: Evaluation, run: Run) -> bool:
    """Whether the run passed and is to be benchmarked. A Q8_0 that stands in for the baseline is not."""
    gate = evaluation.context.recipe.gate
    is_substitute = run.variant == BASELINE != gate.reference and engine_named(run.engine).loads(BASELINE_FORMAT)
    return run.passed and was_served(run) and gate.depth != "static" and not is_substitute
