"""The deployed release flow: it plans a release, and has each hardware target's worker build or test it."""

import dataclasses
from contextlib import suppress
from typing import Annotated, Any

from prefect import flow, runtime
from prefect.client.schemas import State
from pydantic import Field

from quantship.api.manifest import MANIFEST_NAME
from quantship.core.errors import DamagedError, QuantshipError
from quantship.core.files import home_folder
from quantship.core.store import Store
from quantship.manifest.local import read_manifest
from quantship.pipeline.outcome import Outcome
from quantship.pipeline.plan import Request
from quantship.recipe.gate import Depth
from quantship.recipe.load import DEFAULT_RECIPE
from quantship.release.assemble import Evidence
from quantship.release.gc.references import store_for_release
from quantship.release.result import Release, ReleaseFailedError
from quantship.service.published import claim_repos
from quantship.service.retention import mark_finished, mark_started
from quantship.service.shared_store import SharedStore, open_shared_store
from quantship.tasks import children, fan_out, results
from quantship.tasks.base import TaskGraph
from quantship.tasks.children import worker_context
from quantship.tasks.events import classify_result, emit_event_on_failure, failed_state, final_state
from quantship.tasks.logs import announce_final_state, name_run_after

_RELEASE = "release"


@flow(name="release", persist_result=False)
def release(
    source: str,
    recipe: str = DEFAULT_RECIPE,
    quants: list[str] | str | None = None,
    calibration: str | None = None,
    depth: Depth | None = None,
    publish: str | None = None,
    targets: list[str] | str | None = None,
    name: str | None = None,
    keep: Annotated[int, Field(ge=1)] | None = None,
    wait_minutes: Annotated[float, Field(ge=0)] = 15,
    replace: bool = False,
    base: str | None = None,
    watched_folder: str | None = None,
    watched_content: str | None = None,
    evals: list[str] | str | None = None,
    eval_limit: Annotated[int, Field(ge=1)] | None = None,
    tune: bool = False,
) -> State[Any]:
    """Build the variants once, gate and benchmark them on every target, and publish those that pass on all targets.

    Paths must be absolute paths on the coordinator. `wait_minutes` limits the wait for a target with no live worker.
    `base` is the model that the source was fine-tuned from. An adapter is merged into it.
    `evals` are the presets, lm-eval tasks or files to score, and `eval_limit` takes only the first items of each.
    `tune` builds each GGUF type and NVFP4 in its tuned form.
    Only the watch flow sets `watched_folder` (a folder whose checkpoints count as revisions of one source) and
    `watched_content` (the checkpoint's content id when it was polled).
    """
    graph = TaskGraph()
    try:
        with emit_event_on_failure(source), worker_context():
            settings = (recipe, quants, calibration, depth, base, name, watched_folder, evals, eval_limit, tune)
            request = graph.run(_RELEASE, fan_out.plan, source, *settings)
            name_run_after(request.source.name)
            request = fan_out.resolve_targets(request, targets)
            if publish is not None:
                graph.run(_RELEASE, fan_out.check_access, request, publish, replace)
            store, shared, model = store_for_release(home_folder(), request), open_shared_store(), request.source.name
            with results.recording_a_crash(request), children.open_job(shared, model, 60 * wait_minutes) as job:
                mark_started(shared, request, job.id)
                evidence, outcomes = _run_targets(graph, store, job, request, keep, watched_content)
            result = graph.run(_RELEASE, results.assemble, store, evidence, outcomes)
            mark_finished(shared, request)
            if publish:
                result = _publish(graph, store, shared, result, publish, replace)
            result = graph.run(_RELEASE, results.record, store, result)
            fan_out.record_published_repos(shared, result, recipe)
            if keep:
                graph.run(_RELEASE, fan_out.keep_latest_releases, store, model, keep)
    except Exception as error:
        return announce_final_state(failed_state(error))
    return announce_final_state(_final_state(result))


def _publish(
    graph: TaskGraph, store: Store, shared: SharedStore, result: Release, owner: str, may_replace: bool
) -> Release:
    manifests = [read_manifest(folder / MANIFEST_NAME) for folder in result.folders]
    try:
        overtaken = claim_repos(shared, manifests, owner, runtime.flow_run.scheduled_start_time.timestamp())
    except QuantshipError as error:  # do not raise: the release must still be recorded in MLflow
        return dataclasses.replace(result, errors=result.errors | {"publish": error})
    if overtaken:
        return dataclasses.replace(result, publish_results=overtaken)
    return graph.run(_RELEASE, results.publish, store, result, owner, None, may_replace)


def _run_targets(
    graph: TaskGraph, store: Store, job: children.Job, request: Request, keep: int | None, content: str | None
) -> tuple[Evidence, list[Outcome]]:
    with suppress(DamagedError):  # the retry sends the damaged file again, and reuses every cached step
        return _run_targets_once(graph, store, job, request, keep, content)
    return _run_targets_once(graph, store, job, request, keep, content)


def _run_targets_once(
    graph: TaskGraph, store: Store, job: children.Job, request: Request, keep: int | None, content: str | None
) -> tuple[Evidence, list[Outcome]]:
    """Build on the first target that has a live worker, then gate on all targets.

    With a single target, one job both builds and gates.
    """
    targets = request.recipe.targets
    lead = children.wait_for_live_target(targets, job.patience_s)
    fan_out.send_spec(store, job, request, lead, keep, content)
    if len(targets) > 1:
        fan_out.require_report(lead, children.run_children(job, "build", [lead])[lead])
    reports = children.run_children(job, "gate", sorted(targets, key=lambda target: target != lead))
    return graph.run(
        _RELEASE, fan_out.gather, store, job, request, fan_out.collect_measurements(request.source.name, reports)
    )


def _final_state(result: Release) -> State[Any]:
    manifest, ending = result.manifest, classify_result(result)
    absent = manifest.targets_not_measured
    words = [", ".join(entry.name for entry in manifest.released) + "."]
    if result.exit_status:
        words = [str(ReleaseFailedError(result))]
    if absent:
        words.append(f"Not measured on {', '.join(absent)}.")
    words.append(f"Release {manifest.release}.")
    # Report a missed required target as Interrupted, so that a retry can succeed once the target has a worker.
    is_missed = ending == "Rejected" and set(absent) & set(manifest.recipe["gate"]["required_targets"])
    return final_state("Interrupted" if is_missed else ending, " ".join(words))
