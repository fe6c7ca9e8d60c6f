"""Builds each quantized variant and checks its files. One variant's failure does not stop the others."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from quantship.api.artifact import Artifact
from quantship.api.findings import NotRun
from quantship.api.formats import Built, Context, Format
from quantship.core import progress
from quantship.core.errors import QuantshipError, ToolError, UnsupportedError
from quantship.core.store import Store
from quantship.core.unexpected import to_quantship_error
from quantship.corpus.documents import Part
from quantship.corpus.text import Documents, gather_documents
from quantship.manifest.history import find_manifests
from quantship.pipeline.estimate.sizes import estimate_release, require_disk
from quantship.pipeline.estimate.stages import list_stages
from quantship.pipeline.outcome import Outcome
from quantship.pipeline.plan import Plan
from quantship.pipeline.unserved import ONLY_IN_TRANSFORMERS, converts_only_for_proxies
from quantship.recipe.variants import BASELINE
from quantship.registry import BASELINE_FORMAT, FORMATS, STAGES, format_of, format_of_artifact
from quantship.source.checkpoint import Checkpoint, fetch_checkpoint, prepare_checkpoint
from quantship.source.preflight import check_weight_files
from quantship.source.shapes import require_matching_tensors
from quantship.source.source import Source, resolve_source


@dataclass(frozen=True)
class Setup:
    """A plan whose tools and texts are ready."""

    plan: Plan
    context: Context
    documents: dict[Part, Documents]
    drafts: Mapping[str, Source]
    engine_failures: Mapping[str, QuantshipError] = field(default_factory=dict)
    """The engines that could not be set up, in a release that has other variants to make without them."""


def set_up(plan: Plan, store: Store, *, builds: bool = True) -> Setup:
    """Find every remaining problem that needs no weights. `builds` is false where another machine makes the files."""
    recipe, context = plan.recipe, Context(store, plan.recipe, builder=plan.builder)
    if isinstance(recipe.gate.previous, Path):
        for manifest in find_manifests(recipe.gate.previous):
            store.pins.add(manifest.resolve().parent.parent)
    estimate = estimate_release(plan, builds=builds)
    plan = estimate.plan
    for warning in plan.warnings():
        progress.note(warning)
    require_disk(store.home, plan, estimate)
    progress.expect(list_stages(estimate.seconds, store.home, plan.source.name))
    # The texts and the drafts come first: a mistake in them should not wait for a compile.
    documents = gather_documents(store, recipe, FORMATS)
    for stage in STAGES:
        stage.set_up(store, recipe)
    drafts = {name: check_weight_files(resolve_source(name, recipe.source)) for name in sorted(plan.draft_names())}
    require_matching_tensors(store, plan.source)
    failures = _prepare_engines(plan, context)
    if builds and plan.engines.need_conversion:
        variants = plan.variants.of(BASELINE_FORMAT)
        try:
            obstacles = BASELINE_FORMAT.prepare(variants, plan.source, context, lambda: _fetch_ahead(plan, context))
        except UnsupportedError as error:
            if not converts_only_for_proxies(plan.engines, plan.variants.names):
                raise
            progress.note(f"{error.cause} {ONLY_IN_TRANSFORMERS}")
            obstacles = {}
        plan = replace(plan, variants=plan.variants.without(obstacles))
    require_matching_tensors(store, plan.source)  # again, since a first release has only now installed torch
    for skipped in plan.variants.skipped:
        progress.decide(skipped.name, "skipped")
    for reason in dict.fromkeys(skipped.reason for skipped in plan.variants.skipped):
        names = [skipped.name for skipped in plan.variants.skipped if skipped.reason == reason]
        progress.note(f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} skipped: {reason}")
    return Setup(plan, context, documents, drafts, failures)


def _fetch_ahead(plan: Plan, context: Context) -> None:
    """Download the source and install the other formats' tools, while the baseline's tools are compiled."""
    for source in plan.source.with_merged_bases():
        fetch_checkpoint(context.store, source)
    for format in FORMATS:
        if format is not BASELINE_FORMAT and plan.variants.of(format):
            # A format may have no toolchain. A failed install is reported by the variants that need it.
            with suppress(NotImplementedError, QuantshipError):
                format.toolchain(context)


def _prepare_engines(plan: Plan, context: Context) -> dict[str, QuantshipError]:
    failures: dict[str, QuantshipError] = {}
    for engine in plan.engines.in_use:
        try:
            engine.prepare(plan.served_by(engine), plan.engines.target, context)
        except ToolError as error:
            own = [name for name in plan.variants.quants if engine.loads(format_of(name))]
            if len(own) in (0, len(plan.variants.quants)):
                raise
            failures[engine.name] = error
    return failures


def load_checkpoint(context: Context, source: Source, format: Format = BASELINE_FORMAT) -> Checkpoint:
    """Download, merge and mend the source. The format's toolchain is set up only for pickled weights."""
    return prepare_checkpoint(context.store, source, lambda: format.toolchain(context))


def convert_source(
    context: Context, *, is_released: bool, is_needed_by_all: bool = True, is_only_for_proxies: bool = False
) -> tuple[Context, Outcome]:
    """Make and check the baseline's files. A failed conversion is raised if no engine can do without it.

    With `is_only_for_proxies`, a model that the converter does not support is no failure, and gets no files.
    """
    outcome = Outcome(BASELINE)
    try:
        context = replace(context, unquantized=BASELINE_FORMAT.convert(context))
    except Exception as error:
        if is_only_for_proxies and isinstance(error, UnsupportedError):
            return context, outcome.with_notes([NotRun(check="repack", reason=error.cause)])
        if is_needed_by_all:
            raise
        return context, replace(outcome, error=to_quantship_error(error))
    outcome = _finish(outcome, context, is_released, lambda: Built(context.unquantized))[0]
    if outcome.has_ended:
        return context, outcome
    if context.recipe.gate.reference == BASELINE:
        return replace(context, reference=outcome.artifact), outcome
    reference = _finish(outcome, context, False, lambda: BASELINE_FORMAT.make_reference(context))[0]
    context = replace(context, reference=None if reference.has_ended else reference.artifact)
    return context, replace(reference, artifact=outcome.artifact, facts=outcome.facts)


def build_variant(context: Context, variant: str) -> Outcome:
    return _finish(Outcome(variant), context, True, lambda: format_of(variant).build(variant, context))[0]


def rebuild_larger(context: Context, rejected: Outcome, more_bytes: int) -> tuple[Outcome, Built | None]:
    """Rebuild a rejected variant with `more_bytes` more. Also return the build, which lists the raised tensors."""
    artifact, format = rejected.artifact, format_of(rejected.name)
    assert artifact
    outcome = Outcome(rejected.name, tuning=rejected.tuning)
    return _finish(outcome, context, True, lambda: format.repair(artifact, more_bytes, context), is_repair=True)


def inspect_artifact(context: Context, artifact: Artifact) -> Outcome:
    """Check the bytes of a file or folder that someone else made."""
    report = format_of_artifact(artifact).inspect(artifact, context, is_ours=False)
    return Outcome(artifact.variant).with_artifact(artifact).with_notes(report.notes)


def _finish(
    outcome: Outcome, context: Context, is_released: bool, build: Callable[[], Built], *, is_repair: bool = False
) -> tuple[Outcome, Built | None]:
    format, built = format_of(outcome.name), None
    try:
        built = build()
        outcome = replace(outcome, quantization=built.quantization, tuning=built.tuning or outcome.tuning)
        outcome = outcome.with_notes(built.notes)
        if artifact := built.artifact:
            if is_released:
                artifact = format.package(artifact, context)
            outcome = outcome.with_artifact(artifact, with_layout=is_repair or bool(outcome.tuning))
            outcome = outcome.with_notes(format.inspect(artifact, context).notes)
    except Exception as error:
        outcome = replace(outcome, error=to_quantship_error(error))
    return outcome, built
