"""Builds the table of task scores that the card, the report and the summaries show, and the card's `model-index`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from quantship.api.evals import EvalResult
from quantship.api.manifest import Manifest, RunEntry, VariantEntry
from quantship.manifest.runs import (
    describe_engine,
    describe_place,
    describe_scoring,
    has_source_as_baseline,
    is_proxy_run,
)
from quantship.recipe.variants import BASELINE
from quantship.release.card.table import ABSENT, PROXY, Rows, describe_proxy, sort_variants

_HEADINGS = ["Baseline", "Score", "Recovery", "Difference (95% interval)", "Lost / gained", "Items", "Verdict"]
_LEGEND = (
    "Scores are percentages, from lm-eval, and the baseline answered the same items. Recovery is the score divided "
    "by the baseline's, and the difference is in points. Lost and gained count the items on which the variant scores "
    "lower and higher. A task passes if a loss larger than its margin is ruled out, and fails if such a loss is shown."
)
_HUB_DATASET = re.compile(r"([\w-]+/)?\w[\w.-]*", re.ASCII)
_OTHER_DATASET = "custom"


@dataclass(frozen=True)
class ScoreTable:
    headings: list[str]
    rows: Rows
    notes: list[str]

    @property
    def alignments(self) -> list[bool]:
        """For each column, whether it holds figures, which are aligned to the right."""
        return [heading in _HEADINGS[:-1] for heading in self.headings]


def make_evals_table(manifest: Manifest) -> ScoreTable | None:
    """Tabulate every variant's scores. The baseline has a row of its own only for a task that no variant ran."""
    baseline, *others = sort_variants(manifest)
    compared = {result.task for entry in others for run in entry.runs for result in run.evals}
    runs = [(entry, run) for entry in (baseline, *others) for run in entry.runs if run.evals]
    shown = [
        (entry, run, result)
        for entry, run in runs
        for result in run.evals
        if entry is not baseline or result.task not in compared
    ]
    has_one_place = len({describe_place(run) for _, run, _ in shown}) == 1
    labelled, notes = [], []
    for entry, run, result in shown:
        reference = manifest.provenance(run.release).reference
        label = entry.name
        if entry is baseline:
            label, result = "source" if has_source_as_baseline(run) else reference, _without_comparison(result)
        elif reference != BASELINE and not has_source_as_baseline(run):
            notes.append(f"The baseline of {entry.name} is {reference}.")
        if result.verdict == "fail" and run.verdict == "pass":
            notes.append("A task that the release did not require can fail without rejecting the variant.")
        if is_proxy_run(entry, run):
            label += PROXY
            notes.append(describe_proxy(run))
        labelled.append((label if has_one_place else f"{label} {describe_place(run)}", result))
    return tabulate_scores(labelled, notes)


def tabulate_scores(labelled: Sequence[tuple[str, EvalResult]], notes: Sequence[str] = ()) -> ScoreTable | None:
    """Tabulate the results by task. Each is labelled with its variant; without labels, that column is left out."""
    if not labelled:
        return None
    tasks = list(dict.fromkeys(result.task for _, result in labelled))
    labelled = sorted(labelled, key=lambda pair: tasks.index(pair[1].task))
    rows = [[result.task, *filter(None, [label]), *_format_result(result)] for label, result in labelled]
    headings = ["Task", "Variant"] if labelled[0][0] else ["Task"]
    return ScoreTable([*headings, *_HEADINGS], rows, [*_explain_scores(labelled), *dict.fromkeys(notes)])


def _without_comparison(result: EvalResult) -> EvalResult:
    return result.model_copy(update={"baseline": None, "recovery": None, "interval": None})


def _format_result(result: EvalResult) -> list[str]:
    score, items = f"{result.value * 100:.1f}", _count_items(result)
    if result.baseline is None:
        return [ABSENT, score, ABSENT, ABSENT, ABSENT, items, "not compared"]
    difference = f"{(result.value - result.baseline) * 100:+.1f}"
    if result.interval:
        difference += f" ({result.interval[0] * 100:+.1f} to {result.interval[1] * 100:+.1f})"
    verdict: str = result.verdict
    if verdict == "inconclusive" and result.items_needed:
        verdict += f", needs about {result.items_needed:,} items"
    recovery = ABSENT if result.recovery is None else f"{result.recovery:.1%}"
    flips = f"{result.lost:,} / {result.gained:,}"
    return [f"{result.baseline * 100:.1f}", score, recovery, difference, flips, items, verdict]


def _count_items(result: EvalResult) -> str:
    return f"{result.n:,} of {result.items_available:,}" if result.n < result.items_available else f"{result.n:,}"


def _explain_scores(labelled: Sequence[tuple[str, EvalResult]]) -> Iterator[str]:
    """Explain the columns, and say how the tasks were scored. Tasks that were scored alike share a sentence."""
    if any(result.baseline is not None for _, result in labelled):
        yield _LEGEND
    else:
        yield "Scores are percentages, from lm-eval."
    if any(result.stopped_early for _, result in labelled):
        yield "Scoring stops once a verdict is settled, so the items, and the baseline's score on them, can differ."
    labels: dict[tuple[str, str], list[str]] = defaultdict(list)
    for label, result in labelled:
        labels[result.task, describe_scoring(result)].append(label)
    ways = Counter(task for task, _ in labels)
    tasks: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (task, way), shared_by in labels.items():
        tasks[way, f" of {', '.join(shared_by)}" if ways[task] > 1 else ""].append(task)
    yield from (f"{', '.join(names)}{only}: {way}." for (way, only), names in tasks.items())


def make_model_index(manifest: Manifest, name: str) -> list[dict[str, Any]]:
    """Return the released variants' scores in the Hub's `model-index` format, or nothing if there are none.

    The Hub takes a repo to be one model, so each metric's name has the variant.
    """
    results = [
        _make_index_result(entry, run, result)
        for entry in sort_variants(manifest)
        for run in entry.runs
        if entry.released and (entry is not manifest.variants[0] or _served_baseline_file(manifest, run))
        for result in run.evals
    ]
    return [{"name": name, "results": results}] if results else []


def _served_baseline_file(manifest: Manifest, run: RunEntry) -> bool:
    return not has_source_as_baseline(run) and manifest.provenance(run.release).reference == BASELINE


def _make_index_result(entry: VariantEntry, run: RunEntry, result: EvalResult) -> dict[str, Any]:
    dataset: dict[str, Any] = {"type": _OTHER_DATASET, "name": result.task}
    if not result.is_own and _HUB_DATASET.fullmatch(result.dataset or ""):
        dataset |= {"type": result.dataset, "config": result.dataset_config, "split": result.split}
    place = describe_place(run)
    if is_proxy_run(entry, run):
        place = f"weights only, as {describe_engine(run)}'s repack on {run.target}"
    setup = f"{result.num_fewshot}-shot, {_count_items(result)} items, {place}"
    metric = {
        "type": result.metric.partition(",")[0],
        "value": result.value,
        "name": f"{entry.name}: {result.metric.removesuffix(',none')} ({setup})",
        "args": {"variant": entry.name, "num_fewshot": result.num_fewshot, "chat": result.is_chat, "items": result.n},
    }
    dataset = {key: value for key, value in dataset.items() if value}
    return {"task": {"type": "text-generation"}, "dataset": dataset, "metrics": [metric]}
