"""Turns the scores of a variant and its baseline into a result, findings and the list of flipped items."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean

from quantship.api.evals import EVALS, EvalResult, Flip
from quantship.api.findings import Blame, Finding
from quantship.stages.evals.asking import Scored
from quantship.stages.evals.harness import LOCK, Task
from quantship.stages.evals.paired import NonInferiority, Paired

_MOST_CUT_OFF = 0.1


@dataclass(frozen=True)
class TaskScores:
    task: Task
    test: NonInferiority
    scores: Mapping[int, Scored]
    """By the items' numbers."""
    asked: int
    is_chat: bool

    @property
    def stopped_early(self) -> bool:
        return self.asked < self.test.items

    def list_shared(self, baseline: "TaskScores") -> list[int]:
        return sorted(self.scores.keys() & baseline.scores.keys())

    def pair_with(self, baseline: "TaskScores") -> Paired:
        return Paired.of((baseline.scores[each].score, self.scores[each].score) for each in self.list_shared(baseline))


def summarize(own: TaskScores) -> EvalResult:
    """Describe scores that are compared with nothing."""
    loaded = own.task.loaded
    return EvalResult(
        task=own.task.name,
        n=len(own.scores),
        baseline=None,
        value=fmean(each.score for each in own.scores.values()),
        verdict="inconclusive",
        margin=own.test.margin,
        stopped_early=own.stopped_early,
        is_chat=own.is_chat,
        is_own=own.task.settings.path is not None,
        lm_eval_version=LOCK.version_of("lm-eval"),
        **loaded.model_dump(include={"metric", "num_fewshot", "items_available", "dataset", "dataset_config", "split"}),
    )


def compare_with_itself(own: TaskScores) -> EvalResult:
    result = summarize(own)
    update = {"baseline": result.value, "recovery": 1.0 if result.value else None, "interval": (0.0, 0.0)}
    return result.model_copy(update=update | {"verdict": "pass"})


def compare(own: TaskScores, baseline: TaskScores, baseline_engine: str | None) -> tuple[EvalResult, list[Flip]]:
    paired, shared, flips = own.pair_with(baseline), own.list_shared(baseline), list(_list_flips(own, baseline))
    verdict, interval = own.test.decide(paired, is_early=own.stopped_early)
    theirs, ours = (fmean(each.scores[number].score for number in shared) for each in (baseline, own))
    lost = sum(flip.score < flip.baseline_score for flip in flips)
    update = {
        "n": len(shared),
        "baseline": theirs,
        "value": ours,
        "recovery": ours / theirs if theirs else None,
        "interval": interval,
        "flips": len(flips),
        "lost": lost,
        "gained": len(flips) - lost,
        "verdict": verdict,
        "items_needed": own.test.count_items_needed(paired) if verdict == "inconclusive" else None,
        "baseline_engine": baseline_engine,
    }
    return summarize(own).model_copy(update=update), flips


def _list_flips(own: TaskScores, baseline: TaskScores) -> Iterator[Flip]:
    for number in own.list_shared(baseline):
        item, ours, theirs = own.task.loaded.items[number - 1], own.scores[number], baseline.scores[number]
        if ours.score != theirs.score:
            yield Flip(
                task=own.task.name,
                item=number,
                prompt=item.question,
                expected=item.expected,
                baseline_answer=theirs.answer,
                answer=ours.answer,
                baseline_score=theirs.score,
                score=ours.score,
            )


def report_verdict(result: EvalResult, blame: Blame | None) -> Iterator[Finding]:
    """`blame` is None for a task that nobody asked for. Its failure is only a warning."""
    if result.verdict == "pass" or result.baseline is None or result.interval is None:
        return
    low, high = (100 * bound for bound in result.interval)
    margin = f"the margin of {100 * result.margin:g} points"
    difference = 100 * (result.value - result.baseline)
    figures = (
        f"{result.task}: {result.value:.1%} against the baseline's {result.baseline:.1%} on {result.n:,} items, "
        f"a difference of {difference:+.1f} points (95% interval {low:+.1f} to {high:+.1f})."
    )
    if result.verdict == "fail" and blame:
        message = f"{figures} The loss exceeds {margin}."
        yield Finding(check=EVALS, severity="error", message=message, blame=blame)
        return
    if result.verdict == "fail":
        ending = f"The loss exceeds {margin}. Only a task that --eval or the recipe names can reject a variant."
    elif result.baseline <= result.margin:
        ending = "The baseline scores too low for this task to show a loss. Check its prompts and its metric."
    elif result.items_needed is None:
        ending = f"The loss is too close to {margin} for any number of items to settle it."
    else:
        ending = f"To tell whether the loss is within {margin} would take about {result.items_needed:,} items"
        if result.items_needed > result.items_available:
            ending += f", and the task has {result.items_available:,}."
        else:
            ending += ". Raise --eval-limit, or the task's `limit` in the recipe."
    # The table of scores shows an inconclusive verdict, so a warning would repeat it for every task and variant.
    is_notable = result.verdict == "fail" or result.baseline <= result.margin
    yield Finding(check=EVALS, severity="warning" if is_notable else "info", message=f"{figures} {ending}")


def report_unanswered(own: TaskScores) -> Iterator[Finding]:
    """Warn of items whose scores say little about the model."""
    scores, problems = own.scores.values(), []
    if left_out := own.asked - len(scores):
        problems.append(f"{left_out:,} were left out, since they exceed the context or the server cannot score them")
    if failed := sum(each.has_failed for each in scores):
        problems.append(f"{failed:,} got an error from the server, which counts as a wrong answer")
    if (cut_off := sum(each.is_cut_off for each in scores)) > _MOST_CUT_OFF * own.asked:
        problems.append(f"{cut_off:,} got an answer that was cut off at the token limit")
    if problems:
        message = f"{own.task.name}: of {own.asked:,} items, {'; '.join(problems)}."
        yield Finding(check=EVALS, severity="warning", message=message)
