"""Scores a model's responses with a task's own filters and metric. The items come with them, so no data is loaded."""

import json
import math
import numbers
from typing import Any

import datasets
import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask

from quantship.stages.evals.scripts.loading import Refusal, Request, load_subtasks, run

_SHOWN_CHARACTERS = 2000


def skip_data_sets(subtasks: dict[str, dict[str, str]]) -> None:
    """Give each task only its first row, which is all that its constructor reads."""
    download, fewshot_docs, eval_docs = (
        ConfigurableTask.download,
        ConfigurableTask.fewshot_docs,
        ConfigurableTask.eval_docs,
    )

    def read_first_doc(task: Any) -> Any:
        if task.config.task not in subtasks:  # a task that is a Python class gets its name only afterwards
            return eval_docs.fget(task)
        return datasets.Dataset.from_list([json.loads(subtasks[task.config.task]["first_doc"])])

    ConfigurableTask.download = lambda task, *rest: None if task.config.task in subtasks else download(task, *rest)
    ConfigurableTask.fewshot_docs = lambda task: None if task.config.task in subtasks else fewshot_docs(task)
    ConfigurableTask.eval_docs = property(read_first_doc)


def make_instances(task: Any, doc: dict[str, Any], responses: list[Any]) -> list[Any]:
    if task.OUTPUT_TYPE == "generate_until":
        return [Instance("generate_until", doc, (), 0, resps=responses)]
    return [Instance("loglikelihood", doc, (), number, resps=[tuple(each)]) for number, each in enumerate(responses)]


def read_score(task: Any, values: dict[str, Any], metric: str) -> float:
    # A metric's function may name its result itself, as pass_at_k does with pass@1.
    score = values.get(metric, next((values[name] for name in values if name not in task._metric_fn_list), None))
    if not (isinstance(score, numbers.Real | np.bool_) and 0 <= float(score) <= 1):
        raise Refusal("metric", f"does not score each item from 0 to 1 with its metric {metric}")
    return float(score)


def describe_answer(task: Any, doc: dict[str, Any], responses: list[Any], metric: str) -> str:
    if task.OUTPUT_TYPE == "generate_until":
        return str(responses[0]).strip()[-_SHOWN_CHARACTERS:]
    if task.OUTPUT_TYPE == "loglikelihood":
        likelihood, is_greedy = responses[0]
        return f"{'predicts' if is_greedy else 'does not predict'} it, with probability {math.exp(likelihood):.2g}"
    choices = [str(choice) for choice in task.doc_to_choice(doc)]
    lengths = {"acc_norm": [*map(len, choices)], "acc_bytes": [len(choice.encode()) for choice in choices]}
    likelihoods = np.array([likelihood for likelihood, _ in responses[: len(choices)]])
    return choices[int(np.argmax(likelihoods / lengths.get(metric, 1)))][-_SHOWN_CHARACTERS:]


def main(request: Request) -> list[dict[str, Any]]:
    skip_data_sets(request["subtasks"])
    tasks, results = load_subtasks(request), []
    for item in request["items"]:
        task, chosen, doc = tasks[item["subtask"]], request["subtasks"][item["subtask"]], json.loads(item["doc"])
        instances = make_instances(task, doc, item["responses"])
        next(each for each in task._filters if each.name == chosen["filter"]).apply(instances)
        values = task.process_results(doc, [instance.filtered_resps[chosen["filter"]] for instance in instances])
        answer = describe_answer(task, doc, item["responses"], chosen["metric"])
        results.append({"score": read_score(task, values, chosen["metric"]), "answer": answer})
    return results


if __name__ == "__main__":
    run(main)
