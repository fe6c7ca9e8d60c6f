"""Describes and classifies the test runs in a manifest, including those in engines unknown to this version."""

from quantship.api.engines import Engine
from quantship.api.evals import EvalResult
from quantship.api.findings import Fidelity
from quantship.api.formats import Format
from quantship.api.manifest import RunEntry, VariantEntry
from quantship.registry import BASELINE_FORMAT, ENGINES, format_of


def find_engine(name: str) -> Engine | None:
    return next((engine for engine in ENGINES if engine.name == name), None)


def list_engines_loading(format: Format) -> list[Engine]:
    return [engine for engine in ENGINES if engine.loads(format)]


def describe_engine(run: RunEntry) -> str:
    engine = find_engine(run.engine)
    return engine.title if engine else run.engine


def describe_engine_version(run: RunEntry) -> str:
    engine = find_engine(run.engine)
    return engine.describe_version(run.engine_version, {}).partition(" ")[0] if engine else run.engine_version


def describe_place(run: RunEntry) -> str:
    return f"in {describe_engine(run)} on {run.target}"


def describe_run(run: RunEntry) -> str:
    return f"{describe_engine(run)} on {run.target}, profile {run.profile.name}"


def describe_scoring(result: EvalResult) -> str:
    """Say how a task was scored and judged."""
    metric, _, answer_filter = result.metric.partition(",")
    points = f"{result.margin * 100:g}"
    parts = [
        f"{metric} with the filter {answer_filter}" if answer_filter not in ("", "none") else metric,
        f"{result.num_fewshot}-shot",
        f"{'with' if result.is_chat else 'without'} the chat template",
        f"margin {points} point{'s' * (points != '1')}",
    ]
    if result.baseline_engine:
        engine = find_engine(result.baseline_engine)
        parts.append(f"baseline scored in {engine.title if engine else result.baseline_engine}")
    return ", ".join(parts)


def describe_verdict(entry: VariantEntry) -> str:
    """Return a variant's verdict for display: `pass` only if no required run has failed, including later re-gates."""
    if entry.status_label != "pass" or not entry.failed_runs:
        return entry.status_label
    return f"fails {' and '.join(dict.fromkeys(map(describe_place, entry.failed_runs)))}"


def has_source_as_baseline(run: RunEntry) -> bool:
    """Return whether the run's engine uses the source checkpoint itself as the baseline, and not a converted file."""
    engine = find_engine(run.engine)
    return engine is not None and not engine.loads(BASELINE_FORMAT)


def is_proxy_run(entry: VariantEntry, run: RunEntry | None) -> bool:
    """Return whether the run served the variant repacked into another format, and not the variant's own files."""
    format = format_of(entry.name)
    engine = find_engine(run.engine) if run else None
    return engine is not None and format.proxy_format is not None and not engine.loads(format)


def is_emulated(fidelity: Fidelity | None) -> bool:
    return fidelity is not None and fidelity.method == "emulated"


def find_scored_run(entry: VariantEntry) -> RunEntry | None:
    """Return the first run with a full KL divergence, or else the first with a top-k estimate."""
    runs = [(run.fidelity.method == "top-k estimate", run) for run in entry.runs if run.fidelity]
    return min(runs, key=lambda pair: pair[0])[1] if runs else None


def find_fidelity(entry: VariantEntry) -> Fidelity | None:
    run = find_scored_run(entry)
    return run.fidelity if run else None
