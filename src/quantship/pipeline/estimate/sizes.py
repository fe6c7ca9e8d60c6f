"""Estimates a release's sizes from the source's tensor shapes, and refuses to start if the disk is too small."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import Field, InstanceOf

from quantship.api.estimates import FileSize, Forecast, count_parameters
from quantship.api.formats import Context
from quantship.api.manifest import Skipped
from quantship.core import progress
from quantship.core.errors import InputError, QuantshipError, UnsupportedError
from quantship.core.files import home_folder, supports_reflinks
from quantship.core.models import Frozen
from quantship.core.step import label_of
from quantship.core.store import Store
from quantship.core.units import format_bytes
from quantship.memory.layout import Workload, layout_of_size, usual_context
from quantship.pipeline.estimate.base import find_compared_base
from quantship.pipeline.estimate.disk import estimate_peak_bytes, list_built_files
from quantship.pipeline.estimate.hours import estimate_seconds_by_stage
from quantship.pipeline.estimate.obstacles import avoid_obstacles, select_started
from quantship.pipeline.estimate.servers import PlannedServer, ServerPlanner
from quantship.pipeline.plan import Plan
from quantship.pipeline.unserved import ONLY_IN_TRANSFORMERS, converts_only_for_proxies
from quantship.recipe.model import SourceSettings
from quantship.recipe.variants import BASELINE
from quantship.registry import BASELINE_FORMAT, engine_named, format_of
from quantship.source.quantized import dequantize_entries
from quantship.source.source import Source, resolve_source
from quantship.source.tensors import Entries, Shapes, guess_shapes_from_file_size, read_entries, shapes_of

_LEAST_TIMED_SHARE = 0.05


class PlannedVariant(Frozen):
    name: str
    size_bytes: int | None
    """None if the size is known only after the build, as for a fork's own type or a KL divergence goal."""
    bits_per_weight: float | None
    memory_bytes: int | None = None
    """The weights, plus the KV cache and state of one sequence at the estimate's `context_tokens`."""
    is_exact: bool = False
    """Whether the size comes from a dry run of the format's own tools."""


class ReleaseEstimate(Frozen):
    schema_version: Literal[1] = 1
    source: str
    parameters: int
    parameters_are_exact: bool
    context_tokens: int
    source_bytes: int
    baseline_bytes: int
    disk_bytes: int
    """The peak disk use, starting from an empty QUANTSHIP_HOME."""
    low_disk: bool
    low_disk_bytes: int
    """The peak disk use in low-disk mode."""
    hours: float
    hours_by_stage: dict[str, float]
    seconds: dict[progress.Stage, float] = Field(exclude=True)
    """The estimated seconds for each stage of each variant, for the progress display."""
    variants: tuple[PlannedVariant, ...]
    skipped: tuple[Skipped, ...]
    plan: InstanceOf[Plan] = Field(exclude=True)
    """The plan without the variants and the engines that turned out to be impossible."""
    servers: tuple[InstanceOf[PlannedServer], ...] = Field(exclude=True)


def estimate_release(
    plan: Plan, *, low_disk: bool = False, dry_run_in: Store | None = None, builds: bool = True
) -> ReleaseEstimate:
    """Estimate a release's file sizes, servers, memory, disk use and time. Raise if its machine cannot serve it.

    With `dry_run_in`, set up the converter and dry-run it in that store for exact sizes, and time the processor.
    `builds` is false where another machine has made the files, so that no variant can be skipped any more.
    """
    source, recipe = plan.source, plan.recipe
    entries, context = read_entries(source), Context(dry_run_in or Store(home_folder()), recipe, builder=plan.builder)
    shapes = shapes_of(dequantize_entries(source, entries)) if entries else guess_shapes_from_file_size(source)
    if builds:
        plan = plan.without({name: _find_obstacle(name, shapes, plan) for name in plan.variants.names})
    typical = BASELINE_FORMAT.estimate(BASELINE_FORMAT.typical_variant, source, shapes, recipe)
    assert typical
    drafts, exact = dict[str, Source | None](), dict[str, FileSize]()
    unconvertible = None
    while True:
        names = plan.variants.names
        if dry_run_in and entries and plan.engines.need_conversion and not (exact or unconvertible):
            exact, unconvertible = _dry_run(plan, entries, context)
        for name in sorted(plan.draft_names() - drafts.keys()):
            drafts[name] = next(_resolve_models([name], "draft model", recipe.source), None)
        found = {name: draft for name, draft in drafts.items() if draft and name in plan.draft_names()}
        sizes = _estimate_sizes(plan, shapes) | exact
        assumed = {file: size or typical for file, size in sizes.items()}
        file_bytes = {file: size.size_bytes for file, size in assumed.items()}
        forecast = Forecast(source, recipe, plan.machine, names, shapes, file_bytes, plan.engines.need_conversion)
        servers = ServerPlanner(plan, forecast, assumed, found, context).list_servers()
        if unconvertible:
            servers = [each for each in servers if not engine_named(each.engine).loads(BASELINE_FORMAT)]
        if not (adapted := avoid_obstacles(plan, servers, may_skip=builds)):
            break
        plan = adapted
    if unconvertible:
        if not converts_only_for_proxies(plan.engines, names):
            raise unconvertible
        note = f"{unconvertible.cause} {ONLY_IN_TRANSFORMERS}"
        plan = replace(plan, notes=(*plan.notes, note))
    servers, warnings = select_started(plan, servers)
    plan = replace(plan, notes=(*plan.notes, *warnings))
    if exact and not plan.elsewhere:
        shares = {file: size.type_shares for file, size in sizes.items() if size}
        types = {name for each in shares.values() for name, share in each.items() if share >= _LEAST_TIMED_SHARE}
        forecast = replace(forecast, type_shares=shares, cpu=BASELINE_FORMAT.measure_cpu_speed(types, context))
    downloads = list(found.values())
    others = [*_resolve_judges(plan), *filter(None, [find_compared_base(plan)])]
    seconds = estimate_seconds_by_stage(plan, forecast, [*downloads, *others], servers, dry_run_in)
    hours = defaultdict[str, float](float)
    for stage, stage_seconds in seconds.items():
        hours[stage.name] += stage_seconds / 3600
    low_disk = low_disk or recipe.resources.low_disk
    return ReleaseEstimate(
        source=source.pinned,
        parameters=count_parameters(shapes),
        parameters_are_exact=entries is not None,
        context_tokens=usual_context(source.context_tokens),
        source_bytes=sum(source.files.values()),
        baseline_bytes=file_bytes[BASELINE],
        disk_bytes=estimate_peak_bytes(plan, replace(forecast, low_disk=low_disk), downloads, others),
        low_disk=low_disk,
        low_disk_bytes=estimate_peak_bytes(plan, replace(forecast, low_disk=True), downloads, others),
        hours=round(sum(hours.values()), 4),
        hours_by_stage={stage: round(each, 4) for stage, each in hours.items() if each},
        seconds=seconds,
        variants=tuple(_describe_variant(name, sizes[name], source, is_exact=name in exact) for name in names),
        skipped=plan.variants.skipped,
        plan=plan,
        servers=tuple(servers),
    )


def _dry_run(plan: Plan, entries: Entries, context: Context) -> tuple[dict[str, FileSize], UnsupportedError | None]:
    """Return the exact sizes of the baseline's format, or else why the source cannot be converted to it."""
    files = dict.fromkeys([BASELINE, plan.recipe.gate.reference, *plan.variants.of(BASELINE_FORMAT)])
    try:
        return BASELINE_FORMAT.predict_sizes(list(files), plan.source, entries, context), None
    except UnsupportedError as error:
        return {}, error


def _find_obstacle(variant: str, shapes: Shapes, plan: Plan) -> UnsupportedError | None:
    try:
        format_of(variant).estimate(variant, plan.source, shapes, plan.recipe)
    except UnsupportedError as error:
        return error
    return None


def _estimate_sizes(plan: Plan, shapes: Shapes) -> dict[str, FileSize | None]:
    """Estimate the baseline, the reference, each variant and each intermediate file."""
    return {
        file: format_of(variant).estimate(file, plan.source, shapes, plan.recipe)
        for variant in (BASELINE, plan.recipe.gate.reference, *plan.variants.quants)
        for file in list_built_files(plan, variant)
    }


def _describe_variant(name: str, size: FileSize | None, source: Source, *, is_exact: bool) -> PlannedVariant:
    if size is None:
        return PlannedVariant(name=name, size_bytes=None, bits_per_weight=None)
    memory_bytes = None
    if layout := layout_of_size(source, size.size_bytes):
        load = Workload(usual_context(source.context_tokens))
        memory_bytes = size.size_bytes + layout.kv_cache_bytes(load) + layout.state_bytes(load)
    return PlannedVariant(
        name=name,
        size_bytes=size.size_bytes,
        bits_per_weight=round(size.bits_per_weight, 2),
        memory_bytes=memory_bytes,
        is_exact=is_exact,
    )


def _resolve_judges(plan: Plan) -> list[Source]:
    """List the small model that judges the text, if the release is sure to need it and it is not the source."""
    gate, engines = plan.recipe.gate, plan.engines.in_use
    if gate.depth == "static" or gate.judge == "none" or not any(e.needs_small_judge(plan.recipe) for e in engines):
        return []
    judges = _resolve_models([gate.judge], "judge", SourceSettings())
    return [judge for judge in judges if judge.pinned != plan.source.pinned]


def _resolve_models(names: Iterable[str], role: str, settings: SourceSettings) -> Iterator[Source]:
    for name in names:
        try:
            yield resolve_source(name, settings)
        except QuantshipError as error:
            progress.note(f"The {role} {name} is left out of the estimate. {error.cause}")


def require_disk(home: Path, plan: Plan, estimate: ReleaseEstimate) -> None:
    """Raise InputError if the release needs more disk than is free.

    The model's stored steps and its largest release folder count as already written, so that a rerun is not refused.
    """
    usage = shutil.disk_usage(home)
    if not plan.recipe.resources.check_disk or not usage.total or estimate.disk_bytes <= usage.free:
        return
    written = sum(map(_count_folder_bytes, home.glob(f"store/*/{label_of(plan.source.name)}-*")))
    if not supports_reflinks(home):
        releases = (home / "releases" / plan.source.name).glob("[!.]*")
        written += max(map(_count_folder_bytes, releases), default=0)
    needed = estimate.disk_bytes - written
    if needed <= usage.free:
        return
    remedies = ["Free space with `quantship gc`", "set QUANTSHIP_HOME to a larger disk", "ask for fewer variants"]
    if estimate.low_disk_bytes - written <= usage.free:
        remedies.append("use --publish with --low-disk")
    raise InputError(
        f"There is too little disk: the release needs about {format_bytes(needed)} in {home}, "
        f"which has {format_bytes(usage.free)} free.",
        f"{'; '.join(remedies)}; or set resources.check_disk to false in the recipe to start anyway.",
    )


def _count_folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
