"""Expands the recipe's presets to a list of tasks, and checks what needs no lm-eval."""

import math
from functools import cache
from pathlib import Path

import yaml

from quantship.core.errors import InputError, Problems
from quantship.core.files import CONFIGS
from quantship.core.models import Frozen
from quantship.recipe.evals import EvalSettings, EvalTask
from quantship.stages.evals.own_items import read_own_items
from quantship.stages.evals.task_files import is_yaml, read_task_files

DEFAULT_PRESET = "quick"
ALLOW_CODE = "If you trust it, set evals.allow_code to true in the recipe. The code runs as you, without a sandbox."


class TaskSize(Frozen):
    items: int
    prompt_tokens: float
    """For each item, like `output_tokens`."""
    output_tokens: float


class _Catalog(Frozen):
    presets: dict[str, tuple[EvalTask, ...]]
    sizes: dict[str, TaskSize]


@cache
def read_catalog() -> _Catalog:
    return _Catalog.model_validate(yaml.safe_load((CONFIGS / "evals.yaml").read_text()))


def list_tasks(settings: EvalSettings) -> list[EvalTask]:
    """List the tasks with their names, limits and thinking filled in.

    A task that is named replaces a preset's. One that is in two presets gets the larger limit.
    """
    entries = (EvalTask(task=DEFAULT_PRESET),) if settings.tasks is None else settings.tasks
    presets, shared = read_catalog().presets, settings.model_dump(include={"limit", "thinking"}, exclude_none=True)
    from_presets, named = dict[str, EvalTask](), list[EvalTask]()
    for entry in entries:
        own = shared | {key: getattr(entry, key) for key in entry.model_dump(exclude_defaults=True, exclude={"task"})}
        if preset := presets.get(entry.task.lower()):
            if entry.name:
                raise InputError(f"The preset {entry.task} has several tasks, so it takes no name.", "Remove `name`.")
            for task in preset:
                choices = (task.model_copy(update=own | {"name": task.task}), from_presets.get(task.task))
                from_presets[task.task] = max(filter(None, choices), key=lambda each: each.limit or math.inf)
        else:
            named.append(entry.model_copy(update=own | {"name": entry.name or _find_name(entry)}))
    replaced = {task.task for task in named if task.name == task.task}
    by_name: dict[str | None, EvalTask] = {}
    for task in (*(task for task in from_presets.values() if task.task not in replaced), *named):
        if by_name.setdefault(task.name, task) != task:
            raise InputError(
                f"Two tasks are called {task.name}.", "Rename a file, or give one task a `name` in the recipe's evals."
            )
    return list(by_name.values())


def _find_name(task: EvalTask) -> str:
    if not task.path:
        return task.task
    if not task.path.is_file():
        raise InputError(
            f"The task {task.path} is not a file.",
            "Check the path. In a recipe, a relative path starts at the recipe's folder.",
        )
    return read_task_files(task.path).name if is_yaml(task.path) else task.path.stem


def check_tasks(settings: EvalSettings) -> None:
    problems = Problems()
    for path in filter(None, (task.path for task in list_tasks(settings))):
        with problems.collect():
            if not is_yaml(path):
                read_own_items(path)
            elif read_task_files(path).has_code and not settings.allow_code:
                raise InputError(f"{path} runs Python code, through !function.", ALLOW_CODE)
    problems.raise_any()


def list_files(path: Path) -> tuple[Path, ...]:
    """List the local files that a task's file depends on, starting with itself."""
    return read_task_files(path).files if is_yaml(path) else (path,)
