"""The coordinator's tasks in a service release: plan it, send the job to the workers, and collect their results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from prefect import task
from pydantic import TypeAdapter, ValidationError

from quantship.core import progress
from quantship.core.errors import DamagedError, InputError, QuantshipError, ServiceError, UnsupportedError
from quantship.core.machine import CPU, known_targets, this_machine
from quantship.core.store import Store
from quantship.pipeline.outcome import Outcome
from quantship.pipeline.plan import Engines, Plan, Request, read_request
from quantship.recipe.fields import TargetNames
from quantship.recipe.gate import Depth
from quantship.registry import ENGINES
from quantship.release.assemble import Evidence
from quantship.release.gc.collect import collect_garbage
from quantship.release.hub.access import check_can_publish
from quantship.release.result import Release
from quantship.service.job_spec import SPEC_NAME, ReleaseSpec
from quantship.service.published import PublishedRepo
from quantship.service.report import Measured, Report, gather_reports, report_name
from quantship.service.shared_store import SharedStore
from quantship.source.files import content_id
from quantship.tasks.base import OPTIONS, WITH_RETRIES
from quantship.tasks.children import Job, NoWorkerError, find_live_targets
from quantship.tasks.events import ServiceEvent, emit_events


@task(task_run_name="plan", **WITH_RETRIES)
def plan(
    source: str,
    recipe: str,
    quants: Sequence[str] | None,
    calibration: str | None,
    depth: Depth | None,
    base: str | None,
    name: str | None,
    watched_folder: str | None,
    evals: Sequence[str] | None,
    eval_limit: int | None,
    tune: bool,
) -> Request:
    request = read_request(source, recipe, quants, calibration, depth, False, base, name, evals, eval_limit, tune)
    if request.recipe.resources.low_disk:
        raise InputError(
            "The service does not support low-disk mode: a variant's files are needed until every worker has gated it.",
            "Remove resources.low_disk from the recipe, or use `quantship release`.",
        )
    return replace(request, source=replace(request.source, watched_folder=watched_folder))


def resolve_targets(request: Request, named: Sequence[str] | None) -> Request:
    """Set the request's targets: the named ones, else the recipe's, else all that have a live worker.

    GPU targets are sorted first, because the first target builds the variants.
    """
    try:
        targets: Sequence[str] = TypeAdapter(TargetNames).validate_python(named or request.recipe.targets)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, t")
        raise InputError(f"T{cause}.", "Correct the parameter `targets`.") from error
    targets = [*(targets or find_live_targets(list(known_targets()))), *request.recipe.gate.required_targets] or [CPU]
    in_order = tuple(sorted(dict.fromkeys(targets), key=lambda target: target == CPU))
    return replace(request, recipe=request.recipe.model_copy(update={"targets": in_order}))


@task(task_run_name="check access", **OPTIONS)
def check_access(request: Request, owner: str, may_replace: bool) -> None:
    """Check Hub access before any work, assuming the engines that the targets are likely to use."""
    recipe, gpus = request.recipe, {target: bool(known_targets()[target].gpu) for target in request.recipe.targets}
    used = tuple(engine.name for engine in ENGINES if any(engine.can_run(recipe, *each) for each in gpus.items()))
    engines = Engines(recipe.targets[0], used, baselines=used)
    likely_plan = Plan(request.source, recipe, request.variants, engines, this_machine())
    check_can_publish(likely_plan, owner, replace=may_replace)


def send_spec(
    store: Store, job: Job, request: Request, lead: str, keep: int | None, watched_content: str | None
) -> None:
    job.folder.forget(report_name("build", lead))
    spec = ReleaseSpec.pack(store, job.folder, request, lead, keep)
    content = content_id({file.path: file.sha256 for file in spec.checkpoint}, request.source.card.license_file)
    if watched_content not in (None, content):
        raise ServiceError(
            f"{request.source.origin} has changed since the watch flow last polled it, "
            "and may now mix two checkpoints.",
            "The next poll releases it once it has stopped changing.",
        )
    job.folder.write(SPEC_NAME, spec)


def require_report(target: str, result: Report | QuantshipError) -> Report:
    if isinstance(result, QuantshipError):
        raise result
    if error := result.failure:
        raise type(error)(f"On {target}: {error.cause}", f"{error.next_step} (on {result.host})", error.output)
    return result


def collect_measurements(model: str, results: Mapping[str, Report | QuantshipError]) -> dict[str, Measured]:
    """Return each target's measurements.

    A target that has no worker or cannot run the model is skipped, unless it is the first, which built the variants.
    Any other failure is raised.
    """
    by_target: dict[str, Measured] = {}
    for target, result in results.items():
        error = result.failure if isinstance(result, Report) else result
        if by_target and isinstance(error, NoWorkerError | UnsupportedError):
            message = f"{model} was not measured on {target}. {error.cause}"
            progress.note(message)
            emit_events([ServiceEvent(kind="target.missed", model=model, target=target, message=message)])
        elif measured := require_report(target, result).measured:
            by_target[target] = measured
            _raise_if_damaged(measured.outcomes)
    return by_target


def _raise_if_damaged(outcomes: Sequence[Outcome]) -> None:
    """Raise if a file was damaged in transit, so that the coordinator runs the job again."""
    for outcome in outcomes:
        for error in (outcome.error, *(run.error for run in outcome.runs)):
            if isinstance(error, DamagedError):
                raise error


@task(task_run_name="gather", **OPTIONS)
def gather(
    store: Store, job: Job, request: Request, by_target: Mapping[str, Measured]
) -> tuple[Evidence, list[Outcome]]:
    return gather_reports(store, job.folder, request, by_target)


def record_published_repos(shared: SharedStore, release: Release, recipe: str) -> None:
    """Record the repos for the scheduled re-gate."""
    for repo in (repo_result.repo for repo_result in release.publish_results if repo_result.status != "held back"):
        PublishedRepo.load(shared, repo).model_copy(update={"recipe": recipe}).save(shared)


@task(task_run_name="keep latest releases", **OPTIONS)
def keep_latest_releases(store: Store, model: str, count: int) -> None:
    for freed in collect_garbage(store.home, keep=count, model=model).freed:
        if freed.kind == "release":
            progress.note(f"{freed.path} was deleted, because only the latest {count} releases are kept.")
