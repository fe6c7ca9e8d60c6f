"""The tasks that come before any download: planning, checking access to the Hub, and setting the tools up."""

from prefect import task

from quantship.core import progress
from quantship.core.store import Store
from quantship.pipeline import build
from quantship.pipeline.plan import Plan, make_plan
from quantship.recipe.gate import Depth
from quantship.release.hub.access import check_can_publish
from quantship.tasks.base import OPTIONS, WITH_RETRIES


@task(task_run_name="plan", **WITH_RETRIES)
def plan(
    source: str,
    recipe: str,
    quants: list[str] | None,
    calibration: str | None,
    depth: Depth | None,
    low_disk: bool,
    base: str | None,
    name: str | None,
    evals: list[str] | None,
    eval_limit: int | None,
    tune: bool,
) -> Plan:
    return make_plan(source, recipe, quants, calibration, depth, low_disk, base, name, evals, eval_limit, tune)


@task(task_run_name="check access to the Hub", **OPTIONS)
def check_access(plan: Plan, owner: str, may_replace: bool) -> None:
    check_can_publish(plan, owner, replace=may_replace)


@task(task_run_name="set up", **WITH_RETRIES)
def set_up(plan: Plan, store: Store, builds: bool = True) -> build.Setup:
    with progress.stage("set up"):
        return build.set_up(plan, store, builds=builds)
