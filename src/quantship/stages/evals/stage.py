"""Scores the baseline and each variant on the same items of the recipe's tasks, and rejects too large a loss."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import get_args

from quantship.api.estimates import Forecast
from quantship.api.evals import EVALS
from quantship.api.fidelity import FileAccess
from quantship.api.findings import Blame, Finding, Notes, NotRun
from quantship.api.stages import Judgement, Stage, StageContext, Work
from quantship.core import progress
from quantship.core.errors import BadArtifactError, InputError, QuantshipError, UnreachableError, UnsupportedError
from quantship.core.files import sha256_json
from quantship.core.machine import CPU, this_machine
from quantship.core.store import Store
from quantship.recipe.evals import EvalTask
from quantship.recipe.gate import GateSettings, register_checks
from quantship.recipe.model import Recipe
from quantship.serving.owned import strip_folders
from quantship.serving.server import EngineCrashError, Server
from quantship.source.retrieval import task_of
from quantship.source.task import Task as ModelTask
from quantship.stages.behaviour.asking import ServerFailedError
from quantship.stages.evals import judging
from quantship.stages.evals.asking import Asker, Scored
from quantship.stages.evals.estimate import estimate_work
from quantship.stages.evals.harness import Harness, Task
from quantship.stages.evals.judging import TaskScores
from quantship.stages.evals.paired import NonInferiority
from quantship.stages.evals.tasks import check_tasks, list_tasks
from quantship.stages.measuring import USUAL_REASONING_TOKENS, find_task, may_think

# Not the stage's `checks`, which would be listed where no task is asked for too.
register_checks((EVALS,))


@dataclass(frozen=True)
class Scores:
    by_task: Mapping[str, TaskScores]
    notes: Notes
    engine: str
    is_baseline: bool
    """Also true for a file with the baseline's bytes, which is served in the same way."""
    blame: Blame | None
    """None if the tasks were not asked for, and so reject nothing."""


class EvalsStage(Stage[Scores]):
    name = EVALS
    tasks = get_args(ModelTask)
    depends_on_profile = False

    def check_recipe(self, recipe: Recipe) -> None:
        if EVALS in recipe.gate.required_checks and not recipe.evals.tasks:
            raise InputError(
                "The recipe requires the check evals, but no task is named.",
                "Pass --eval, as in --eval quick, or set `evals` in the recipe.",
            )
        check_tasks(recipe.evals)

    def set_up(self, store: Store, recipe: Recipe) -> None:
        if recipe.evals.tasks and recipe.gate.reaches(self.min_depth):
            for task in list_tasks(recipe.evals):
                Harness(recipe.evals).load(store, task)

    def estimate_work(self, forecast: Forecast, is_on_cpu: bool, store: Store | None) -> Work | None:
        recipe, is_on_gpu = forecast.recipe, bool(forecast.machine.gpus) and not is_on_cpu
        if task_of(forecast.source) != "generation" or not _has_tasks(recipe, is_on_gpu):
            return None
        reasoning_tokens = may_think(forecast.traits) * min(USUAL_REASONING_TOKENS, recipe.gate.reasoning_tokens)
        return estimate_work(recipe.evals, reasoning_tokens, store)

    def applies(self, context: StageContext) -> bool:
        trial, recipe = context.trial, context.recipe
        if trial.another_profile_passed or trial.plain or trial.is_only_for_scale:
            return False
        is_on_gpu = trial.server.target != CPU and bool(this_machine().gpus)
        return _has_tasks(recipe, is_on_gpu and find_task(trial.server, context.origin) == "generation")

    def skipped_checks(self, context: StageContext) -> tuple[str, ...]:
        return (EVALS,) if self.applies(context) else ()

    def measure(self, server: Server, context: StageContext) -> Scores | NotRun:
        settings, baseline = context.recipe.evals, context.baseline
        theirs = baseline.measurement_of(EvalsStage) if baseline else None
        if reason := _explain_no_run(server, context, theirs):
            return NotRun(check=EVALS, reason=reason)
        if baseline and theirs and (server.engine, server.inputs()) == (theirs.engine, baseline.server.inputs()):
            return theirs
        entries = list_tasks(settings)
        if theirs and not settings.tasks:
            entries = [entry for entry in entries if entry.name in theirs.by_task]
        by_task, notes = _score_tasks(server, context, entries, theirs)
        if theirs:
            notes += [note for note in theirs.notes if isinstance(note, NotRun)]
        elif not context.is_baseline:
            why = "The baseline failed." if context.origin else "Pass --source."
            if baseline:
                why = baseline.why_unserved or "The baseline has none."
            notes.append(NotRun(check=EVALS, reason=f"The task scores are not compared with a baseline's. {why}"))
        blame: Blame = "unknown"
        # After another error, the gate's own experiments find the cause, which may be the engine or the profile.
        if theirs and theirs.engine == server.engine and not server.is_external and context.report.passed:
            blame = server.blame_for_weights() if isinstance(server, FileAccess) else "quantization"
        return Scores(by_task, notes, server.engine, context.is_baseline, blame if settings.tasks else None)

    def judge(self, measured: Scores, baseline: Scores | None, settings: GateSettings) -> Judgement:
        notes, results, flips = list(measured.notes), [], []
        for name, own in measured.by_task.items():
            theirs = baseline.by_task.get(name) if baseline else None
            notes += judging.report_unanswered(own)
            if measured.is_baseline:
                results.append(judging.compare_with_itself(own))
            elif baseline and theirs and own.list_shared(theirs):
                other_engine = baseline.engine if baseline.engine != measured.engine else None
                result, flipped = judging.compare(own, theirs, other_engine)
                results.append(result)
                flips += flipped
                notes += judging.report_verdict(result, measured.blame)
            else:
                results.append(judging.summarize(own))
        return Judgement(notes, details={"evals": tuple(results), "flips": tuple(flips)})


def _has_tasks(recipe: Recipe, is_on_gpu: bool) -> bool:
    if recipe.evals.tasks is None:
        return is_on_gpu and recipe.gate.reaches("standard")
    return bool(recipe.evals.tasks)


def _explain_no_run(server: Server, context: StageContext, theirs: Scores | None) -> str | None:
    if find_task(server, context.origin) != "generation":
        return "Task scores need a model that generates text."
    if context.is_baseline and not context.report.passed:
        return "An earlier check failed."
    if not (context.recipe.evals.tasks or context.is_baseline or theirs):
        return "The baseline has no task scores to compare with."
    return None


def _score_tasks(
    server: Server, context: StageContext, entries: list[EvalTask], theirs: Scores | None
) -> tuple[dict[str, TaskScores], Notes]:
    harness, scores, tasks = Harness(context.recipe.evals), {}, []
    notes: Notes = []

    def skip(error: QuantshipError) -> None:
        """Raise, unless nobody asked for the task, this kind of server cannot run it, or the file has failed."""
        if context.recipe.evals.tasks and context.report.passed and not isinstance(error, UnsupportedError):
            raise error
        progress.note(str(error))
        notes.append(NotRun(check=EVALS, reason=strip_folders(error.cause)))

    for entry in entries:
        try:
            tasks.append(harness.load(context.store, entry))
        except QuantshipError as error:
            skip(error)
            if not isinstance(error, InputError) or isinstance(error, UnreachableError):
                break  # without lm-eval or a network, the other tasks would only wait for the same error
    # Generation comes first, while the gate's server is still up.
    for task in sorted(tasks, key=lambda task: not task.generates):
        asker = Asker(context.store, server, context.settings, harness, task)
        try:
            own = _score_task(asker, context, task, len(tasks), theirs.by_task.get(task.name) if theirs else None)
        except (ServerFailedError, EngineCrashError) as error:
            progress.note(error.message)  # not in the finding, since it may quote an item
            check = error.check if isinstance(error, ServerFailedError) else "crash"
            message = f"{server.title} stalled or crashed during the task {task.name}."
            notes.append(NotRun(check=EVALS, reason=message))
            if context.recipe.evals.tasks:
                notes.append(Finding(check=check, severity="error", message=message, blame="engine"))
            break
        except BadArtifactError as error:
            if context.recipe.evals.tasks:
                raise
            notes.append(NotRun(check=EVALS, reason=error.message))
            continue
        except QuantshipError as error:
            skip(error)
            continue
        if own.scores:
            scores[task.name] = own
        else:
            notes.append(
                NotRun(check=EVALS, reason=f"Every item of {task.name} exceeds the context or cannot be scored.")
            )
    return {task.name: scores[task.name] for task in tasks if task.name in scores}, notes


def _score_task(asker: Asker, context: StageContext, task: Task, tasks: int, theirs: TaskScores | None) -> TaskScores:
    settings = context.recipe.evals
    margin = settings.margin_for(context.trial.variant, task.settings)
    test = NonInferiority(len(task.loaded.items), margin, tasks, settings.stop_early and theirs is not None)
    # An early look needs a random sample, and files are often sorted by topic. This order is the same in every run.
    items = sorted(task.loaded.items, key=lambda item: sha256_json([item.subtask, item.doc]))
    own = TaskScores(task, test, dict[int, Scored](), 0, asker.is_chat)
    for look in test.looks:
        own = replace(own, scores={**own.scores, **asker.score(items[own.asked : look])}, asked=look)
        paired = own.pair_with(theirs) if theirs else None
        if paired and paired.n and test.decide(paired, is_early=True)[0] != "inconclusive":
            break
    return own
