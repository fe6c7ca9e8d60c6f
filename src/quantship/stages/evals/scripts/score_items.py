"""Scores a model's responses with a task's own filters and metric. The items come with them, so no data is loaded."""

import json
from typing import Any

import datasets
from lm_eval.api.task import ConfigurableTask

from quantship.stages.evals.scripts.grading import grade
from quantship.stages.evals.scripts.loading import Request, load_subtasks, run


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


def main(request: Request) -> list[dict[str, Any]]:
    subtasks, results = request["subtasks"], []
    skip_data_sets(subtasks)
    tasks = load_subtasks(request)
    for item in request["items"]:
        name = item["subtask"]
        results.append(grade(tasks[name], subtasks[name], json.loads(item["doc"]), item["responses"]))
    return results


if __name__ == "__main__":
    run(main)
