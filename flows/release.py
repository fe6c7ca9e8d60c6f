"""The Prefect flow behind `quantship release`: builds, tests and publishes a model's variants on this machine."""

from contextlib import ExitStack, closing

from prefect import flow

from quantship.core import progress
from quantship.core.files import home_folder
from quantship.flows.variants import COMPARISON, PLAN, VariantTasks
from quantship.pipeline.plan import require_a_destination
from quantship.recipe.gate import Depth
from quantship.recipe.load import DEFAULT_RECIPE
from quantship.release.assemble import Evidence
from quantship.release.gc.references import store_for_release
from quantship.release.hub.low_disk import Uploads
from quantship.release.result import Release, ReleaseFailedError
from quantship.tasks import prepare, results
from quantship.tasks.base import TaskGraph
from quantship.tasks.events import emit_event_on_failure
from quantship.tasks.logs import name_run_after, reporting_to_prefect

_RELEASE = "release"


@flow(name="release", persist_result=False)
def release(
    source: str,
    recipe: str = DEFAULT_RECIPE,
    quants: list[str] | None = None,
    calibration: str | None = None,
    depth: Depth | None = None,
    publish: str | None = None,
    low_disk: bool = False,
    replace: bool = False,
    base: str | None = None,
    name: str | None = None,
    evals: list[str] | None = None,
    eval_limit: int | None = None,
    tune: bool = False,
) -> Release:
    """Build, gate and benchmark the variants of a checkpoint. The run fails unless all of them pass.

    `publish` is the user or the organisation on the Hub to publish to. The token comes from the environment.
    `replace` allows replacing or deleting Hub files that came from another source model or were added by hand.
    `base` is the model that the source was fine-tuned from, and `name` names the release, its files and its repos.
    `evals` are the presets, lm-eval tasks or files to score, and `eval_limit` takes only the first items of each.
    `tune` builds each GGUF type and NVFP4 in its tuned form.
    """
    graph = TaskGraph()
    with emit_event_on_failure(source), reporting_to_prefect(), ExitStack() as stack:
        settings = (recipe, quants, calibration, depth, low_disk, base, name, evals, eval_limit, tune)
        plan = graph.run(PLAN, prepare.plan, source, *settings)
        name_run_after(plan.source.name)
        require_a_destination(plan, publish)
        if publish is not None:
            graph.run(PLAN, prepare.check_access, plan, publish, replace)
        store, uploads = store_for_release(home_folder(), plan), None
        with results.recording_a_crash(plan):
            setup = graph.run(PLAN, prepare.set_up, plan, store)
            if publish is not None and plan.recipe.resources.low_disk:
                uploads = stack.enter_context(closing(Uploads(store, setup.plan, publish)))
            context, outcomes = VariantTasks(graph, setup, uploads=uploads).evaluate()
        evidence, steps = Evidence.of(setup.plan, context), [COMPARISON, *plan.variants.quants]
        with progress.stage(_RELEASE):
            result = graph.run(_RELEASE, results.assemble, store, evidence, outcomes, after=steps)
            if uploads:
                uploads.note_verdicts(result.manifest)
            if publish:
                result = graph.run(_RELEASE, results.publish, store, result, publish, uploads, replace)
            result = graph.run(_RELEASE, results.record, store, result)
    if result.exit_status:
        raise ReleaseFailedError(result)
    return result
