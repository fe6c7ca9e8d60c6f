"""Records a release in MLflow: a parent run, and a child run for each variant."""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from quantship.errors import QuantshipError, ServiceError
from quantship.files import locked
from quantship.manifest.model import MANIFEST_NAME, RunEntry, VariantEntry
from quantship.manifest.release import Release
from quantship.process import without_credentials
from quantship.publish.assemble import release_id
from quantship.publish.tracking_uri import EXPERIMENT, tracking_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient

_RELEASE_TAG = "quantship.release"
_STATUS = {"passed": "FINISHED", "rejected": "FINISHED", "error": "FAILED", "not built": "KILLED"}


def record_release(home: Path, release: Release) -> str:
    """Returns the parent run's id. A release that is there already is not recorded twice."""
    manifest, identity = release.manifest, release_id(release.manifest)
    params = {
        "model": manifest.source.name,
        "source_repo": manifest.source.repo or "local folder",
        "source_commit": manifest.source.commit or "none",
        "target": manifest.target,
        "llama_cpp": manifest.tools.get("llama.cpp", "none"),
        "modelopt": manifest.tools.get("nvidia-modelopt", "none"),
        "vllm": manifest.tools.get("vllm", "none"),
        "depth": manifest.recipe["gate"]["depth"],
        "calibration": manifest.calibration.origin if manifest.calibration else "none",
        "evaluation": manifest.evaluation.origin,
    }
    with _experiment(home) as experiment:
        parent = experiment.run(manifest.source.name, identity)
        for variant in manifest.variants:
            # The variant's own run has the figures of its first engine and profile. The others get a run each.
            for run in (None, *variant.runs[1:]):
                name = f"{variant.name} {run.engine} {run.profile.name}" if run else variant.name
                child = experiment.run(name, f"{identity}/{name}", {"mlflow.parentRunId": parent})
                _finish_child(experiment, child, release, variant, run, params)
        experiment.finish(
            parent,
            "FAILED" if release.errors else "FINISHED",
            params={**params, "variants": " ".join(variant.name for variant in manifest.variants)},
            tags={"verdict": manifest.verdict, "blame": manifest.blame or "none", "path": str(release.folder)},
            artifact=release.folder / MANIFEST_NAME,
        )
    return parent


def record_failure(home: Path, model: str, error: QuantshipError) -> None:
    """For a release that ended before it had a variant."""
    with _experiment(home) as experiment:
        run = experiment.client.create_run(experiment.id, run_name=model).info.run_id
        experiment.finish(run, "FAILED", params={"model": model}, tags={"verdict": "fail"}, note=str(error))


def _finish_child(
    experiment: "_Experiment",
    child: str,
    release: Release,
    variant: VariantEntry,
    run: RunEntry | None,
    params: Mapping[str, str],
) -> None:
    result, served = run or variant, run or next(iter(variant.runs), None)
    params = {**params, "variant": variant.name}
    tags: dict[str, str] = {"verdict": result.verdict, "status": result.status, "blame": result.blame or "none"}
    tags["clearance"] = variant.clearance or "none"
    if served:
        params |= {"engine": served.engine, "profile": served.profile.name, "target": served.target}
        tags["kernels"] = ", ".join(served.kernels)
    folder = release.folder.with_name(variant.folder or release.folder.name)
    experiment.finish(
        child,
        _STATUS[result.status],
        params=params,
        tags=tags,
        note="\n\n".join(f.message for f in result.findings if f.severity == "error" or f.check == "coverage"),
        metrics=_metrics(variant, served or variant),
        artifact=folder / result.transcripts if result.transcripts else None,
    )


def _metrics(variant: VariantEntry, result: VariantEntry | RunEntry) -> dict[str, float]:
    metrics: dict[str, float | None] = {
        "size/bytes": variant.size_bytes,
        "size/bits_per_weight": variant.bits_per_weight,
    }
    if fidelity := result.fidelity:
        # An estimate from the top tokens must not share a chart with the full figure.
        kld = "top_k_kld" if fidelity.method == "top-k estimate" else "kld"
        metrics |= {f"quality/{name.replace('kld', kld)}": value for name, value in fidelity if name != "method"}
    if result.speed:
        metrics |= {f"speed/{name}": value for name, value in result.speed if name.endswith("_per_s")}
    return {name: value for name, value in metrics.items() if value is not None}


class _Experiment:
    def __init__(self, client: "MlflowClient", artifact_location: str | None) -> None:
        self.client = client
        existing = client.get_experiment_by_name(EXPERIMENT)
        if existing and existing.lifecycle_stage == "deleted":
            client.restore_experiment(existing.experiment_id)
        # The tag opens the page on the runs, not on traces.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        self.id = existing.experiment_id if existing else client.create_experiment(EXPERIMENT, artifact_location, tags)

    def run(self, name: str, identity: str, tags: Mapping[str, str] | None = None) -> str:
        found = self.client.search_runs([self.id], f"tags.`{_RELEASE_TAG}` = '{identity}'", max_results=1)
        run = (
            found[0]
            if found
            else self.client.create_run(self.id, tags={_RELEASE_TAG: identity, **(tags or {})}, run_name=name)
        )
        return str(run.info.run_id)

    def finish(
        self,
        run: str,
        status: str,
        *,
        params: Mapping[str, str],
        tags: Mapping[str, str],
        note: str = "",
        metrics: Mapping[str, float] | None = None,
        artifact: Path | None = None,
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        if self.client.get_run(run).info.status != "RUNNING":
            return
        now_ms = int(time.time() * 1000)
        self.client.log_batch(
            run,
            metrics=[Metric(name, value, now_ms, 0) for name, value in (metrics or {}).items()],
            params=[Param(name, value) for name, value in params.items()],
            tags=[RunTag(name, value) for name, value in {**tags, "mlflow.note.content": note[:5000]}.items() if value],
        )
        if artifact:
            self.client.log_artifact(run, str(artifact))
        self.client.set_terminated(run, status)


@contextmanager
def _experiment(home: Path) -> Iterator[_Experiment]:
    # MLflow ignores DO_NOT_TRACK=1, and retries an unreachable server for four minutes.
    os.environ["DO_NOT_TRACK"] = "true"
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    uri = tracking_uri(home)
    # A server chooses where its artifacts go; without one they would land in the working folder.
    artifact_location = (home / "mlflow-artifacts").as_uri() if uri.startswith("sqlite:") else None
    try:
        # Two runs must not create the database's tables at once.
        with locked(home / "mlflow", "write to MLflow"):
            yield _Experiment(MlflowClient(uri), artifact_location)
    except Exception as error:  # MLflow lets its database's and its stores' own errors through
        raise ServiceError(
            f"MLflow at {without_credentials(uri)} did not take the release.",
            "The release is on disk. Check MLFLOW_TRACKING_URI and what it names, then run again to record it.",
            without_credentials(str(error))[:500],
        ) from error
