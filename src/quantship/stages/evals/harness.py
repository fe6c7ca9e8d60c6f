"""Runs lm-eval in its own toolchain. It writes a task's prompts, and later scores a model's responses to them."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import get_token

from quantship.core.errors import InputError, UnreachableError, did_you_mean
from quantship.core.files import sha256_json
from quantship.core.models import Frozen
from quantship.core.process import Job
from quantship.core.step import Step
from quantship.core.store import Store, hash_user_files
from quantship.core.toolchain import Lock, ToolchainFolder, create_environment, interpreter, pip, python_in, run_script
from quantship.recipe.evals import EvalSettings, EvalTask
from quantship.stages.evals.own_items import read_own_items
from quantship.stages.evals.task_files import is_yaml, read_task_files
from quantship.stages.evals.tasks import ALLOW_CODE, list_files, read_catalog

LOCK = Lock("lm-eval")
_SCRIPTS = "stages/evals/scripts"
_INDEX, _RESULT = "index.json", "result.json"
_NEXT_STEPS = {
    "code": ALLOW_CODE,
    "metric": "Choose another task, or set its `metric` in the recipe to one that scores each item from 0 to 1.",
    "package": "Add the package to evals.packages in the recipe.",
    "network": "Check the connection to the Hub, or give the items as a local JSONL file.",
    "nltk": "Put that resource in a folder, and set NLTK_DATA to it.",
    "task": "Check the task's definition and its data set. A gated data set needs a Hub token with access to it.",
}


class Prompt(Frozen):
    """A request for generated text."""

    content: str | tuple[dict[str, str], ...]
    """Plain text, or chat messages. A last message from the assistant is to be continued."""
    stop: tuple[str, ...]
    max_tokens: int
    sampling: dict[str, float | int]
    repeats: int


class Item(Frozen):
    number: int
    """The item's position in the task, counted from 1."""
    subtask: str
    doc: str
    """lm-eval's row, as JSON."""
    question: str
    expected: str
    pairs: tuple[tuple[str, str], ...] = ()
    """For a log-likelihood task: the contexts, each with the continuation to score."""
    plain: Prompt | None = None
    chat: Prompt | None = None


class LoadedTask(Frozen):
    metric: str
    num_fewshot: int
    items_available: int
    dataset: str | None
    dataset_config: str | None
    split: str | None
    subtasks: dict[str, dict[str, str]]
    """What the scoring script needs to set each subtask up without its data set."""
    items: tuple[Item, ...]


@dataclass(frozen=True)
class Task:
    settings: EvalTask
    loaded: LoadedTask
    definition: str
    """A hash of everything that changes the score of a given response to a given item."""
    location: dict[str, Any]
    """Tells the scripts where the task is defined."""

    @property
    def name(self) -> str:
        return self.settings.name or self.settings.task

    @property
    def generates(self) -> bool:
        return any(item.plain for item in self.loaded.items)


@dataclass(frozen=True)
class Harness:
    settings: EvalSettings

    @property
    def folder(self) -> ToolchainFolder:
        inputs = {"lock": LOCK.digest, "python": interpreter(), "packages": self.settings.packages}
        return ToolchainFolder("lm-eval", inputs)

    def ensure(self) -> Path:
        return self.folder.ensure("install lm-eval", self._install)

    def load(self, store: Store, task: EvalTask) -> Task:
        """Download the task's data if need be, and write the prompts of its first items."""
        path = task.path
        files = hash_user_files(store.home, list_files(path), f"read {path.name}") if path else []
        # An item of a JSONL file is scored by its own row alone, so its score outlives a change to the other rows.
        origin = [task.task]
        if path:
            origin = files if is_yaml(path) else []
        definition = sha256_json([LOCK.digest, self.settings.packages, origin, task.metric, 1])
        prompts = task.model_dump(include={"limit", "num_fewshot"})
        prompts["generation"] = task.generation.model_dump(exclude_none=True)
        inputs = {
            "task": definition,
            "files": files,
            "prompts": prompts,
            "code": self.settings.allow_code,
        }

        location = self._locate(task)

        def build(job: Job) -> None:
            request = location | prompts
            if path and not is_yaml(path):
                request["rows"] = read_own_items(path).rows
            # Only this script gets the token, for gated data sets. It never sees a model's output.
            token = get_token()
            self._run(job, "build_items.py", task, request, {"HF_TOKEN": token} if token else {})

        output = store.run(Step("eval-task", "", task.name or "", inputs), build)
        return Task(task, LoadedTask.model_validate_json(output.files[_RESULT].path.read_bytes()), definition, location)

    def score(self, job: Job, task: Task, responses: Sequence[tuple[Item, Any]]) -> list[dict[str, Any]]:
        """Return each item's `score`, and the `answer` that lm-eval read from the responses."""
        items = [{"subtask": item.subtask, "doc": item.doc, "responses": each} for item, each in responses]
        request = task.location | {"subtasks": task.loaded.subtasks, "items": items}
        self._run(job, "score_items.py", task.settings, request, {})
        scores: list[dict[str, Any]] = json.loads((job.folder / _RESULT).read_bytes())
        (job.folder / _RESULT).unlink()
        return scores

    def _install(self, job: Job) -> None:
        create_environment(job, LOCK, ["--no-compile", *LOCK.requirements])
        if self.settings.packages:
            pip(job, ["install", *self.settings.packages])
        # lm-eval would otherwise parse its 14,000 YAML files at every start.
        job.activity.detail = "listing its tasks"
        run_script(job, python_in(job.folder), f"{_SCRIPTS}/index_tasks.py", [job.folder / _INDEX], {})

    def _locate(self, task: EvalTask) -> dict[str, Any]:
        index, path = self.ensure() / _INDEX, task.path
        request = {"index": str(index), "metric": task.metric, "allow_code": self.settings.allow_code}
        if path and is_yaml(path):
            files = read_task_files(path)
            return request | {"task": files.name, "files": [*map(str, files.tasks)], "folder": str(files.data_folder)}
        if path:
            return request | {"kind": read_own_items(path).kind}
        if task.task not in (known := json.loads(index.read_bytes())):
            presets = read_catalog().presets
            raise InputError(
                f"lm-eval has no task {task.task}.",
                f"{did_you_mean(task.task, [*presets, *known])}Give a preset ({', '.join(presets)}), "
                "the name of an lm-eval task, or the path of a .jsonl or .yaml file.",
            )
        return request | {"task": task.task}

    def _run(self, job: Job, script: str, task: EvalTask, request: dict[str, Any], env: dict[str, str]) -> None:
        allowed = str(int(self.settings.allow_code))
        with tempfile.TemporaryDirectory(prefix="quantship-evals-") as folder:
            path, refusal = Path(folder, "request.json"), Path(folder, "refusal.json")
            path.write_text(json.dumps(request))
            env = env | {"TQDM_DISABLE": "1", "HF_ALLOW_CODE_EVAL": allowed}
            env["HF_DATASETS_TRUST_REMOTE_CODE"] = allowed
            run_script(job, python_in(self.ensure()), f"{_SCRIPTS}/{script}", [path, job.folder / _RESULT], env)
            if refusal.exists():
                kind, cause, details = json.loads(refusal.read_bytes())
                error = UnreachableError if kind == "network" else InputError
                raise error(f"The task {task.name} {cause}.", _NEXT_STEPS[kind], details)
