"""Estimates how long a release takes when nothing is cached. Variants that share the cores take as long as in turn.

Each Format estimates its own builds. This module adds the download, the gate and the benchmark.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from quantship.api.engines import Engine
from quantship.api.estimates import Forecast, Speed
from quantship.api.formats import Format
from quantship.core.machine import Target, known_targets, target_of
from quantship.core.progress import SHARED, Stage
from quantship.core.store import Store
from quantship.memory.layout import layout_from_config
from quantship.pipeline.estimate.base import find_compared_base, list_base_files
from quantship.pipeline.estimate.disk import count_download_bytes, list_built_files
from quantship.pipeline.estimate.servers import PlannedServer
from quantship.pipeline.plan import Plan
from quantship.recipe.gate import Depth
from quantship.recipe.variants import BASELINE
from quantship.registry import BASELINE_FORMAT, FORMATS, STAGES, engine_named, format_of, spec_of
from quantship.source.retrieval import task_of
from quantship.source.source import Source
from quantship.stages.behaviour.asking import count_thinking_replies
from quantship.stages.measuring import SLOTS, USUAL_REASONING_TOKENS
from quantship.stages.trial import Scope, select_profiles

_Steps = Iterator[tuple[str, float]]
"""The stage and the seconds of each step."""


class _ProbeWork(NamedTuple):
    """The work of all behaviour probes on one served file."""

    prompt_tokens: int
    answer_tokens: int
    decode_steps: int
    """Concurrent answers share a step."""
    attention_seconds: float
    """The time of one core in attention, for each layer and each 1,000 of the model's width."""


# Counted in SmolLM2-135M's transcripts, and extrapolated for soak. The network's rate is assumed.
_PROBE_WORK = {
    "static": _ProbeWork(0, 0, 0, 0),
    "quick": _ProbeWork(600, 1_700, 480, 0.15),
    "standard": _ProbeWork(6_500, 4_800, 1_600, 2),
    "soak": _ProbeWork(30_000, 45_000, 13_000, 50),
}
# The greedy answers and the deep positions, and the long prompt for a baseline that defers its own.
_SERVED_WORK = _ProbeWork(200, 320, 130, 0.1)
_LONG_PROMPTS_WORK = {"standard": _ProbeWork(4_200, 0, 0, 1.3), "soak": _ProbeWork(16_500, 0, 0, 20)}
_START_SECONDS = 20  # Prefect, MLflow and the card
_DOWNLOAD_BYTES_PER_S = 100e6
_DISK_BYTES_PER_S = 500e6  # to load, hash or scan a file
_MERGE_BYTES_PER_S = 100e6  # to merge an adapter, and hash the result
_SOURCE_CHECK_TOKENS = 1024  # scored in transformers
_RETRIEVAL_TOKENS = {"embedding": 4_000, "reranking": 8_000}  # in the test texts


def estimate_seconds_by_stage(
    plan: Plan,
    forecast: Forecast,
    others: Sequence[Source],
    servers: Sequence[PlannedServer],
    store: Store | None = None,
) -> dict[Stage, float]:
    """`others` are the models that are downloaded beside the source."""
    seconds: defaultdict[Stage, float] = defaultdict(float)
    seconds[Stage("start")] = _START_SECONDS / forecast.cpu.pace
    seconds[Stage("download")] = count_download_bytes([plan.source, *others]) / _DOWNLOAD_BYTES_PER_S
    baseline = _estimate_baseline(plan, forecast, {each.engine for each in servers if each.variant == BASELINE})
    for variant, steps in ((BASELINE, baseline), *_estimate_variants(plan, forecast)):
        for name, step_seconds in steps:
            seconds[Stage(name, variant)] += step_seconds
    for server in servers:
        start = engine_named(server.engine).start_seconds + forecast.sizes[server.file] / _DISK_BYTES_PER_S
        seconds[Stage(server.purpose, server.variant)] += start
    for stage, stage_seconds in _estimate_stages(plan, forecast, servers, store):
        seconds[stage] += stage_seconds
    return dict(seconds)


def _estimate_stages(
    plan: Plan, forecast: Forecast, servers: Sequence[PlannedServer], store: Store | None
) -> Iterator[tuple[Stage, float]]:
    """Add the work that stages estimate themselves, once for each file whose run decides something."""
    stages = [stage for stage in STAGES if plan.recipe.gate.reaches(stage.min_depth)]
    served = dict.fromkeys((each.variant, each.file, each.engine) for each in servers if each.is_required)
    for variant, file, engine in served:
        backend = engine_named(engine).predict_backend(plan.recipe, forecast.machine)
        speed = forecast.estimate_speed(file, backend)
        for stage in stages:
            if work := stage.estimate_work(forecast, backend == "cpu", store):
                tokens = _ProbeWork(work.prompt_tokens, work.output_tokens, work.output_tokens // SLOTS, 0)
                starts = work.tool_starts * (forecast.tool_start_seconds + forecast.sizes[file] / _DISK_BYTES_PER_S)
                yield Stage(stage.name, variant), starts + _estimate_work_seconds(forecast, speed, tokens, False)


def _estimate_baseline(plan: Plan, forecast: Forecast, served_in: Collection[str]) -> _Steps:
    gate = plan.recipe.gate
    if plan.source.merge:
        yield "convert", plan.source.weight_bytes / _MERGE_BYTES_PER_S / forecast.cpu.pace
    if plan.engines.need_conversion:
        for file in dict.fromkeys([BASELINE, gate.reference]):
            yield from _estimate_build(BASELINE_FORMAT, file, forecast)
        if gate.transformers and gate.reaches("standard"):
            yield (
                "gate",
                forecast.tool_start_seconds + _SOURCE_CHECK_TOKENS * forecast.estimate_speed(BASELINE).prefill_seconds,
            )
    for engine in plan.engines.in_use:
        file = gate.reference if engine.loads(BASELINE_FORMAT) else BASELINE
        if engine.name not in served_in:
            if gate.depth != "static":  # its logits are computed without a server
                reading = plan.recipe.evaluation.positions * forecast.estimate_speed(file).prefill_seconds
                yield "gate", forecast.tool_start_seconds + forecast.sizes[file] / _DISK_BYTES_PER_S + reading
            continue
        yield from _estimate_serving(plan, forecast, engine, BASELINE, file, plan.scope(BASELINE))
        if find_compared_base(plan):  # the base reads the text too
            yield "gate", engine.start_seconds + _estimate_fine_tune_seconds(plan, forecast, engine, file)
    if find_compared_base(plan):
        yield "gate", forecast.tool_start_seconds  # to tokenize that text
    for file in list_base_files(plan):
        yield "gate", sum(seconds for _, seconds in _estimate_build(BASELINE_FORMAT, file, forecast))


def _estimate_fine_tune_seconds(plan: Plan, forecast: Forecast, engine: Engine, file: str) -> float:
    """Assume that the positions where the fine-tune differs from its base are spread over the whole text."""
    speed = forecast.estimate_speed(file, engine.predict_backend(plan.recipe, forecast.machine))
    return forecast.sizes[file] / _DISK_BYTES_PER_S + plan.recipe.evaluation.positions * speed.prefill_seconds


def _estimate_variants(plan: Plan, forecast: Forecast) -> Iterator[tuple[str, _Steps]]:
    for format in FORMATS:
        yield SHARED, iter(format.estimate_shared_cost(plan.variants.of(format), forecast).seconds.items())
    built: set[str] = set()
    for variant in plan.variants.quants:
        format = format_of(variant)
        for file in list_built_files(plan, variant):
            if file not in built:
                built.add(file)
                yield variant, _estimate_build(format, file, forecast)
        for engine in plan.engines.in_use:
            if engine.loads(format):
                yield variant, _estimate_serving(plan, forecast, engine, variant, variant, plan.scope(variant))
            elif format.proxy_format and engine.loads(format.proxy_format):
                proxy = spec_of(variant).related_files[-1]
                yield variant, _estimate_serving(plan, forecast, engine, variant, proxy, "first")


def _estimate_build(format: Format, file: str, forecast: Forecast) -> _Steps:
    yield from format.estimate_cost(file, forecast).seconds.items()
    yield "gate", 2 * forecast.sizes[file] / _DISK_BYTES_PER_S  # hashed, then scanned


def _estimate_serving(plan: Plan, forecast: Forecast, engine: Engine, variant: str, file: str, scope: Scope) -> _Steps:
    recipe, depth = plan.recipe, plan.recipe.gate.depth
    backend = engine.predict_backend(recipe, forecast.machine)
    is_on_cpu = backend == "cpu" if backend else not forecast.machine.gpus
    speed = forecast.estimate_speed(file, backend)
    profiles = select_profiles(engine.serving(recipe), variant, plan.engines.target, scope)
    if (task := task_of(plan.source)) != "generation":
        seconds = 0 if depth == "static" else speed.prefill_seconds
        yield "gate", len(profiles) * _RETRIEVAL_TOKENS[task] * seconds
        if variant == BASELINE and recipe.gate.transformers:
            yield "gate", _RETRIEVAL_TOKENS[task] * seconds
        yield "benchmark", len(profiles) * min(_RETRIEVAL_TOKENS[task] * seconds, recipe.benchmark.max_seconds)
        return
    if variant == BASELINE and BASELINE not in plan.variants.names and is_on_cpu and depth != "static":
        depth = "quick"  # the baseline defers its other answers
    probes = _estimate_probe_seconds(forecast, speed, depth, is_on_cpu)
    if recipe.gate.reaches("standard"):
        probes += _estimate_work_seconds(forecast, speed, _SERVED_WORK, is_on_cpu)
        if depth != recipe.gate.depth:
            probes += _estimate_work_seconds(forecast, speed, _LONG_PROMPTS_WORK[recipe.gate.depth], is_on_cpu)
    # The baseline reads every answer, to judge the text.
    probes += _PROBE_WORK[depth].answer_tokens * forecast.estimate_speed(BASELINE, backend).prefill_seconds
    yield "gate", len(profiles) * probes
    if recipe.gate.depth == "static":
        return
    # Where only the second half of each chunk is scored, twice as many tokens are read.
    scores_every_token = recipe.evaluation.scored == "all" and not recipe.llama_cpp.is_fork
    caches = set(map(engine.read_cache_types, profiles)) - {None} if variant != BASELINE else ()
    tokens = (1 + len(caches)) * (1 if scores_every_token else 2) * recipe.evaluation.positions
    yield "gate", tokens * speed.prefill_seconds
    if find_compared_base(plan):
        yield "gate", _estimate_fine_tune_seconds(plan, forecast, engine, file)
    is_swept = variant == file and variant in plan.variants.names
    gpu_bytes = sum(gpu.memory_bytes or forecast.machine.memory_bytes for gpu in forecast.machine.gpus)
    uses_cpu = is_on_cpu or 0 < gpu_bytes < forecast.sizes[file]
    yield "benchmark", len(profiles) * _estimate_benchmark_seconds(forecast, speed, uses_cpu, is_swept)


def _estimate_work_seconds(forecast: Forecast, speed: Speed, work: _ProbeWork, is_on_cpu: bool) -> float:
    # Decoding several answers at once is bound by compute on a slow device, and by memory on a fast one.
    seconds = max(work.answer_tokens * speed.prefill_seconds, work.decode_steps * speed.decode_seconds)
    seconds += work.prompt_tokens * speed.prefill_seconds
    if is_on_cpu and (layout := layout_from_config(forecast.source)):
        seconds += work.attention_seconds * len(layout.layers) * layout.width / 1000 / forecast.machine_pace
    return seconds


def _estimate_probe_seconds(forecast: Forecast, speed: Speed, depth: Depth, is_on_cpu: bool) -> float:
    gate = forecast.recipe.gate.model_copy(update={"depth": depth})
    seconds = _estimate_work_seconds(forecast, speed, _PROBE_WORK[depth], is_on_cpu)
    reasoning_tokens = count_thinking_replies(forecast.traits, gate) * min(
        USUAL_REASONING_TOKENS, gate.reasoning_tokens
    )
    return seconds + reasoning_tokens * max(speed.decode_seconds, SLOTS * speed.prefill_seconds)


def _estimate_benchmark_seconds(forecast: Forecast, speed: Speed, is_on_cpu: bool, is_swept: bool) -> float:
    """Assume that each point is repeated until it reaches a limit, as on a noisy machine."""
    settings = forecast.recipe.benchmark.for_release(forecast.recipe.gate.depth, is_on_cpu=is_on_cpu)
    if not is_swept:
        settings = settings.without_a_sweep()
    target = known_targets().get(target_of(forecast.machine), Target())
    lengths = target.prompt_lengths if settings.prompt_lengths is None else settings.prompt_lengths
    streams = target.streams if settings.streams is None else settings.streams
    points = {*((1, length) for length in lengths), *((count, settings.prompt_tokens) for count in (1, *streams))}
    total = 0.0
    for count, tokens in points:
        # A decoding step of many streams is compute-bound, as prefill is.
        one_round = count * tokens * speed.prefill_seconds
        one_round += settings.output_tokens * max(speed.decode_seconds, count * speed.prefill_seconds)
        total += max(settings.repeats * one_round, min(settings.most_repeats * one_round, settings.max_seconds))
    return total
