"""Scores the responses to one item with a task's own filter and metric."""

import math
import numbers
import random
import sys
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance

from quantship.stages.evals.scripts.loading import Refusal

SHOWN_CHARACTERS = 2000
_ROUNDING = 1e-6  # a sum of probabilities may exceed 1 by this


def grade(task: Any, chosen: dict[str, str], doc: dict[str, Any], responses: list[Any]) -> dict[str, Any]:
    """`chosen` names the metric and the filter."""
    # IFEval's checks draw random numbers, and the same reply must get the same score from every model.
    random.seed(0)
    if langdetect := sys.modules.get("langdetect"):
        langdetect.DetectorFactory.seed = 0
    if task.OUTPUT_TYPE == "generate_until":
        instances = [Instance("generate_until", doc, (), 0, resps=responses)]
    else:
        instances = [Instance("loglikelihood", doc, (), n, resps=[tuple(each)]) for n, each in enumerate(responses)]
    next(each for each in task._filters if each.name == chosen["filter"]).apply(instances)
    values = task.process_results(doc, [instance.filtered_resps[chosen["filter"]] for instance in instances])
    answer = _describe_answer(task, doc, responses, chosen["metric"])
    return {"score": _read_score(task, values, chosen["metric"]), "answer": answer[-SHOWN_CHARACTERS:]}


def _read_score(task: Any, values: dict[str, Any], metric: str) -> float:
    # A metric's function may name its result itself, as pass_at_k does with pass@1.
    score = values.get(metric, next((values[name] for name in values if name not in task._metric_fn_list), None))
    if not (isinstance(score, numbers.Real | np.bool_) and 0 <= float(score) <= 1 + _ROUNDING):
        raise Refusal("metric", f"does not score each item from 0 to 1 with its metric {metric}")
    return min(float(score), 1)


def _describe_answer(task: Any, doc: dict[str, Any], responses: list[Any], metric: str) -> str:
    if task.OUTPUT_TYPE == "generate_until":
        return str(responses[0]).strip()
    if task.OUTPUT_TYPE == "loglikelihood":
        likelihood, is_greedy = responses[0]
        return f"{'predicts' if is_greedy else 'does not predict'} it, with probability {math.exp(likelihood):.2g}"
    choices = [str(choice) for choice in task.doc_to_choice(doc)]
    lengths = {"acc_norm": [*map(len, choices)], "acc_bytes": [len(choice.encode()) for choice in choices]}
    likelihoods = np.array([likelihood for likelihood, _ in responses[: len(choices)]])
    return choices[int(np.argmax(likelihoods / lengths.get(metric, 1)))]
