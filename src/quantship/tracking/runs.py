"""A release as runs: a parent, and below it one for each variant, target and profile, all with the same names."""

from collections.abc import Iterator
from pathlib import Path

from quantship.benchmark.speed import Speed, SweepPoint
from quantship.card.table import fidelity_of
from quantship.card.text import escaped
from quantship.manifest.model import MANIFEST_NAME, Manifest, RunEntry, VariantEntry
from quantship.manifest.names import QUALITY_PLOT, RECIPE_NAME, REPORT_NAME, SPEED_PLOT
from quantship.tracking.events import Built, Crashed
from quantship.tracking.experiment import Experiment, Point
from quantship.tracking.view import comparison_page

NONE = "none"
_STATUS = {"passed": "FINISHED", "rejected": "FINISHED", "error": "FAILED", "not built": "KILLED"}


def record_release(experiment: Experiment, event: Built) -> str:
    """Returns the parent run's id."""
    manifest, params = event.manifest, _params(event.manifest)
    parent = experiment.run(f"{manifest.source.name} {manifest.release}", str(manifest.release))
    if parent.info.status != "RUNNING":
        return str(parent.info.run_id)
    # The page lists the newest run first, and the baseline belongs on top.
    children = [
        _record_run(experiment, event, parent.info.run_id, variant, run)
        for variant in reversed(manifest.variants)
        for run in reversed(variant.runs or (None,))
    ]
    first, others = event.folders[0], event.folders[1:]
    experiment.finish(
        parent,
        "FAILED" if any(variant.status == "error" for variant in manifest.variants) else "FINISHED",
        params=params | {"variants": " ".join(variant.name for variant in manifest.variants)},
        tags={"verdict": manifest.verdict, "blame": manifest.blame or NONE, "path": str(first)},
        note=f"[Compare the variants]({comparison_page(experiment.id, children[::-1])})",
        metrics=_ladder(manifest),
        artifacts=[
            *((first / name, None) for name in (MANIFEST_NAME, RECIPE_NAME, REPORT_NAME, QUALITY_PLOT, SPEED_PLOT)),
            *((folder / name, folder.name) for folder in others for name in (MANIFEST_NAME, QUALITY_PLOT, SPEED_PLOT)),
        ],
    )
    return str(parent.info.run_id)


def record_crash(experiment: Experiment, event: Crashed) -> None:
    run, tags = experiment.run(event.subject, event.id), {"verdict": "fail"}
    experiment.finish(run, "FAILED", params={"model": event.subject}, tags=tags, note=escaped(event.message))


def _params(manifest: Manifest) -> dict[str, str]:
    return {
        "model": manifest.source.name,
        "release": str(manifest.release),
        "source_repo": manifest.source.repo or "local folder",
        "source_commit": manifest.source.commit or NONE,
        "target": manifest.target,
        "llama_cpp": manifest.tools.get("llama.cpp", NONE),
        "modelopt": manifest.tools.get("nvidia-modelopt", NONE),
        "vllm": manifest.tools.get("vllm", NONE),
        "depth": manifest.recipe["gate"]["depth"],
        "calibration": manifest.calibration.origin if manifest.calibration else NONE,
        "evaluation": manifest.evaluation.origin,
    }


def _record_run(experiment: Experiment, event: Built, parent: str, variant: VariantEntry, run: RunEntry | None) -> str:
    """A variant's first run has its name and its verdict."""
    manifest, is_further = event.manifest, run is not None and run is not variant.runs[0]
    name = f"{variant.name} {run.engine} {run.profile.name}" if run and is_further else variant.name
    name += f" on {run.target}" if run and run.target != variant.runs[0].target else ""
    result = run if run and is_further else variant
    served = {"engine": run.engine, "profile": run.profile.name, "target": run.target} if run else {}
    folder = next((folder for folder in event.folders if folder.name == variant.folder), event.folders[0])
    notable = (finding for finding in result.findings if finding.severity == "error" or finding.check == "coverage")
    files: list[Path] = [folder / MANIFEST_NAME, folder / RECIPE_NAME]
    child = experiment.run(name, f"{manifest.release}/{name}", {"mlflow.parentRunId": parent})
    experiment.finish(
        child,
        _STATUS[result.status],
        params=_params(manifest) | {"variant": variant.name, "engine": NONE, "profile": NONE} | served,
        tags={
            "verdict": result.verdict,
            "status": result.status,
            "blame": result.blame or NONE,
            "clearance": variant.clearance or NONE,
            "kernels": ", ".join(run.kernels) if run else "",
            "published": "no",
            "hub_commit": NONE,
        },
        note="\n\n".join(escaped(finding.message) for finding in notable),
        metrics=_metrics(manifest.variants[0], variant, run),
        artifacts=[(path, None) for path in (*files, *([folder / result.transcripts] if result.transcripts else []))],
    )
    return str(child.info.run_id)


def _metrics(baseline: VariantEntry, variant: VariantEntry, run: RunEntry | None) -> Iterator[Point]:
    result, size = run or variant, variant.size_bytes
    metrics: dict[str, float | None] = {
        "size/bytes": size,
        "size/gigabytes": size and size / 1e9,
        "size/bits_per_weight": variant.bits_per_weight,
        "size/ratio_to_baseline": size / baseline.size_bytes if size and baseline.size_bytes else None,
    }
    if fidelity := result.fidelity:
        # An estimate from the top tokens must not share a chart with the full figure.
        kld = "top_k_kld" if fidelity.method == "top-k estimate" else "kld"
        for name, value in fidelity.model_dump(exclude={"method"}).items():
            metrics[f"quality/{name.replace('kld', kld)}{'_nats' if 'kld' in name else ''}"] = value
    if tuning := variant.tuning:
        metrics |= {"tuning/tuned_kld_nats": tuning.tuned.kld, "tuning/stock_kld_nats": tuning.stock.kld}
    if variant.repairs:
        metrics["tuning/repairs"] = len(variant.repairs) - 1
    if speed := result.speed:
        yardstick = _yardstick(baseline, run).speed
        for phase in ("decode", "prefill"):
            own = metrics[f"speed/{phase}_tokens_per_s"] = getattr(speed, f"{phase}_tokens_per_s")
            theirs = getattr(yardstick, f"{phase}_tokens_per_s", None)
            metrics[f"speed/{phase}_ratio_to_baseline"] = own / theirs if theirs else None
        metrics |= _further(speed)
    # The comparison page plots the first that it was given.
    yield from ((name, value, 0) for name, value in sorted(metrics.items()) if value is not None)
    for point in speed.sweep if speed else ():
        yield from _point("speed/by_streams", point, point.streams)
    for point in speed.by_prompt_length if speed else ():
        yield from _point("speed/by_prompt_tokens", point, point.prompt_tokens or 0)


def _further(speed: Speed) -> dict[str, float | None]:
    metrics: dict[str, float | None] = {f"latency/{name}": value for name, value in _latencies(speed)}
    metrics |= {f"gpu/{name}": value for name, value in speed.gpus or ()}
    for each in speed.speculation:
        metrics[f"speculation/{each.workload}_acceptance_rate"] = each.acceptance_rate
        metrics[f"speculation/{each.workload}_speed_up"] = each.speed_up
    return metrics


def _point(group: str, point: SweepPoint, step: int) -> Iterator[Point]:
    rates = point.model_dump(include={f"{phase}_tokens_per_s" for phase in ("output", "decode", "prefill")})
    for name, value in (*rates.items(), *_latencies(point)):
        if value is not None:
            yield f"{group}/{name}", value, step


def _latencies(figures: Speed | SweepPoint) -> Iterator[tuple[str, float]]:
    for name in ("time_to_first_token", "time_between_tokens"):
        yield from ((f"{name}_{percentile}", value) for percentile, value in getattr(figures, name) or ())


def _yardstick(baseline: VariantEntry, run: RunEntry | None) -> VariantEntry | RunEntry:
    """The baseline in the same engine on the same target, with the same profile where it had that."""
    if run is None:
        return baseline
    alike = [other for other in baseline.runs if other.key[:2] == run.key[:2] and other.speed]
    return min(alike, key=lambda other: other.key != run.key, default=run.model_copy(update={"speed": None}))


def _ladder(manifest: Manifest) -> Iterator[Point]:
    """The variants as a sweep, in which the step is the size in megabytes."""
    for variant in manifest.variants[1:]:
        fidelity = fidelity_of(variant)
        if fidelity and fidelity.method != "top-k estimate" and variant.size_bytes:
            yield "quality/by_megabytes/kld_nats", fidelity.kld, round(variant.size_bytes / 1e6)
