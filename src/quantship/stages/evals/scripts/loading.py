"""Loads a task in lm-eval, and refuses code that the user has not allowed."""

import json
import os
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import lm_eval.utils
from jinja2.exceptions import SecurityError
from jinja2.sandbox import SandboxedEnvironment
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager, _factory
from lm_eval.tasks._index import Entry, Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from quantship.stages.evals.scripts.own_tasks import make_own_task

Request = dict[str, Any]


class Refusal(BaseException):
    """The arguments are a key of the next step, and the cause. No Exception, since lm-eval swallows those."""


def run(main: Callable[[Request], object]) -> None:
    """Pass the request to `main`. Write its result, or else refusal.json beside the request."""
    path, result = map(Path, sys.argv[1:])
    try:
        result.write_text(json.dumps(main(json.loads(path.read_bytes()))))
    except (Refusal, Exception) as error:
        traceback.print_exc()
        path.with_name("refusal.json").write_text(json.dumps(_explain(error)))


def _explain(error: BaseException) -> tuple[str, str, str]:
    """Only the third part may quote an item: the cause can end up in a manifest."""
    details = f"{type(error).__name__}: {error}"[:600]
    if isinstance(error, Refusal):
        return error.args[0], error.args[1], ""
    if isinstance(error, SecurityError):
        return "code", "has a template that reaches into Python", details
    if isinstance(error, ImportError):
        return "package", "needs a Python package that is not installed", details
    if isinstance(error, LookupError) and "nltk" in str(error).lower():
        return "nltk", "needs data for NLTK that could not be downloaded", details
    if isinstance(error, ConnectionError | TimeoutError):
        return "network", "needs a data set that cannot be downloaded", details
    return "task", "fails in lm-eval", details


def load_subtasks(request: Request, *, is_chat: bool = False) -> dict[str, Any]:
    """Return the task by its name, or the members of a group or a tag."""
    if "kind" in request:
        task = make_own_task(request["kind"], request.get("rows", []), is_chat=is_chat)
        return {task.task_name: task}
    if not request["allow_code"]:
        _refuse_code(is_own="files" in request)
    manager = TaskManager(include_defaults=False)
    for name, (kind, path, tags) in json.loads(Path(request["index"]).read_bytes()).items():
        manager.task_index[name] = Entry(name, Kind[kind], path and Path(path), tags=set(tags))
    own: dict[str, Entry] = {}
    for path in map(Path, request.get("files", ())):
        TaskIndex.process_cfg(load_yaml(path, resolve_func=False), path, own)
    manager.task_index.update(own)
    os.chdir(request.get("folder", "."))
    return dict(manager.load([request["task"]])["tasks"])


def _refuse_code(*, is_own: bool) -> None:
    def check(config: dict[str, Any]) -> None:
        if config.get("unsafe_code"):
            raise Refusal("code", "runs the code that the model generates")

    # A task's own module may run code as soon as it is imported, so its YAML is checked before that.
    def load_checked(path: Path, **options: Any) -> Any:
        check(load_yaml(path, resolve_func=False))
        return load_yaml(path, **options)

    def init_checked(task: Any, *arguments: Any, **options: Any) -> None:
        check(options.get("config") or {})
        init(task, *arguments, **options)

    def refuse_metric(*_: object, **__: object) -> NoReturn:
        raise Refusal("code", "has a metric whose code comes from the Hub")

    init, ConfigurableTask.__init__, _factory.load_yaml = ConfigurableTask.__init__, init_checked, load_checked
    sys.modules["evaluate"] = evaluate = types.ModuleType("evaluate")
    evaluate.__dict__["load"] = refuse_metric
    if is_own:
        plain = lm_eval.utils.env
        lm_eval.utils.env = SandboxedEnvironment(undefined=plain.undefined, keep_trailing_newline=True)
        lm_eval.utils.env.filters.update(plain.filters)
