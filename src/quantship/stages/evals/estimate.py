"""Estimates the tokens that one model reads and generates for the tasks, if none stops early."""

from quantship.api.stages import Work
from quantship.core.store import Store
from quantship.recipe.evals import EvalSettings, EvalTask
from quantship.stages.evals.harness import Harness, Task
from quantship.stages.evals.own_items import read_own_items
from quantship.stages.evals.paired import NonInferiority
from quantship.stages.evals.task_files import is_yaml
from quantship.stages.evals.tasks import TaskSize, list_tasks, read_catalog

_CHARACTERS_PER_TOKEN = 4
_USUAL_ANSWER_TOKENS = 200
_UNKNOWN_TASK = TaskSize(items=1000, prompt_tokens=300, output_tokens=50)


def estimate_work(settings: EvalSettings, reasoning_tokens: int, store: Store | None) -> Work:
    """With a store, load the tasks whose size is not known."""
    prompt_tokens = output_tokens = 0.0
    starts = 0
    for task in list_tasks(settings):
        size = _find_size(settings, task, store)
        items = min(size.items, task.limit or size.items)
        starts += len(NonInferiority(items, settings.margin, 1, settings.stop_early).looks)
        thinks = bool(size.output_tokens) and task.thinking is not False and task.chat is not False
        prompt_tokens += items * size.prompt_tokens
        output_tokens += items * (size.output_tokens + thinks * reasoning_tokens)
    return Work(round(prompt_tokens), round(output_tokens), starts)


def _find_size(settings: EvalSettings, task: EvalTask, store: Store | None) -> TaskSize:
    known = read_catalog().sizes.get(task.task)
    if task.path and not is_yaml(task.path):
        kind, rows = read_own_items(task.path)
        texts = (value for row in rows for key, value in row.items() if key not in ("gold", "solution", "answers"))
        tokens = sum(len("".join(text)) for text in texts) / len(rows) / _CHARACTERS_PER_TOKEN
        output_tokens = _USUAL_ANSWER_TOKENS * (kind == "question")
        return TaskSize(
            items=len(rows), prompt_tokens=tokens * (1 + (task.num_fewshot or 0)), output_tokens=output_tokens
        )
    if store and (not known or task.num_fewshot is not None):
        return _measure(Harness(settings).load(store, task))
    return known or _UNKNOWN_TASK


def _measure(task: Task) -> TaskSize:
    characters = output_tokens = 0
    for item in task.loaded.items:
        contexts = {context for context, _ in item.pairs}  # each is read once
        characters += sum(map(len, contexts)) + sum(len(continuation) for _, continuation in item.pairs)
        if prompt := item.plain:
            characters += len(prompt.content)
            output_tokens += prompt.repeats * min(prompt.max_tokens, _USUAL_ANSWER_TOKENS)
    items = len(task.loaded.items)
    prompt_tokens = characters / _CHARACTERS_PER_TOKEN / items
    return TaskSize(items=items, prompt_tokens=prompt_tokens, output_tokens=output_tokens / items)
