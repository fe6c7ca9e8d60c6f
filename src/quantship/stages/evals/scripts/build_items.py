"""Has lm-eval write the requests for the first items of a task: as plain text and, for generation, as chat messages."""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from lm_eval.api.metrics import mean
from lm_eval.models.utils import normalize_gen_kwargs

from quantship.stages.evals.scripts.grading import SHOWN_CHARACTERS, grade
from quantship.stages.evals.scripts.loading import Refusal, Request, load_subtasks, run

_FEWSHOT_SEED = 1234  # lm-eval's default, like the other two seeds
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "repetition_penalty")
# Where a task sets no limit. The first is lm-eval's default; a chat model explains at more length.
_MAX_TOKENS, _MAX_CHAT_TOKENS = 256, 1024
_TRIAL_ITEMS, _TRIAL_REPLY = 200, "This is a trial. The answer is 1."


def choose_metric(task: Any, wanted: str | None) -> dict[str, str]:
    """Choose the first metric that is a mean over the items, and the filter that a chat model's answers can pass."""
    higher = task.higher_is_better()
    metrics = [name for name, function in task.aggregation().items() if function is mean and higher.get(name)]
    filters = [each.name for each in task._filters]
    if task.OUTPUT_TYPE == "loglikelihood_rolling" or not metrics:
        raise Refusal("metric", "has no metric that is a mean of the items' scores")
    metric, _, filter = (part.strip() for part in (wanted or metrics[0]).partition(","))
    if metric not in metrics:
        raise Refusal(
            "metric", f"has no metric {metric} that is a mean of the items' scores, only {', '.join(metrics)}"
        )
    if filter and filter not in filters:
        raise Refusal("metric", f"has no filter {filter}, only {', '.join(filters)}")
    return {"metric": metric, "filter": filter or next((name for name in filters if "flexible" in name), filters[0])}


def build_requests(task: Any, request: Request, count: int, *, is_chat: bool) -> dict[int, list[Any]]:
    shots = request["num_fewshot"]
    task.set_config("num_fewshot", task.get_config("num_fewshot") or 0 if shots is None else shots)
    task.set_fewshot_seed(_FEWSHOT_SEED)
    # The server applies the chat template, so lm-eval's "prompt" is the list of messages.
    template = (lambda messages, **_: json.dumps(messages)) if is_chat else None
    task.build_all_requests(limit=count, apply_chat_template=is_chat, fewshot_as_multiturn=True, chat_template=template)
    by_item = defaultdict(list)
    for instance in task.instances:
        by_item[instance.doc_id].append(instance)
    return by_item


def describe_prompt(instance: Any, request: Request, *, is_chat: bool) -> dict[str, Any]:
    context, options = instance.args
    overrides = request["generation"]
    if "temperature" in overrides:
        overrides = {"do_sample": overrides["temperature"] > 0, **overrides}
    options = normalize_gen_kwargs(options | overrides, _MAX_CHAT_TOKENS if is_chat else _MAX_TOKENS)
    return {
        "content": json.loads(context) if is_chat else context,
        "stop": [text for text in options["until"] if text],
        "max_tokens": options["max_gen_toks"],
        "sampling": {name: options[name] for name in _SAMPLING if name in options},
        "repeats": instance.repeats or 1,
    }


def describe_item(task: Any, instances: list[Any]) -> dict[str, Any]:
    doc = instances[0].doc
    question, expected = task.doc_to_text(doc), task.doc_to_target(doc)
    if task.OUTPUT_TYPE == "multiple_choice":
        choices = task.doc_to_choice(doc)
        if task.multiple_input:  # the choices are the contexts of one continuation
            question, expected = f"...{expected}", question
        if isinstance(expected, int) and 0 <= expected < len(choices):
            expected = choices[expected]
    return {
        "doc": json.dumps(doc, default=str),
        "question": str(question)[-SHOWN_CHARACTERS:],
        "expected": str(expected).strip()[-SHOWN_CHARACTERS:],
    }


def try_grading(task: Any, chosen: dict[str, str], item: dict[str, Any]) -> None:
    """Grade a made-up response, so that a missing package or resource shows before any model has answered."""
    if not getattr(task, "UNSAFE_CODE", False):
        responses = (
            [_TRIAL_REPLY] * item["plain"]["repeats"] if "plain" in item else [(-1.0, False)] * len(item["pairs"])
        )
        grade(task, chosen, json.loads(item["doc"]), responses)


def find_shared(values: Iterable[Any]) -> Any:
    first, *others = set(values)
    return None if others else first


def main(request: Request) -> dict[str, Any]:
    random.seed(0)
    np.random.seed(1234)
    tasks = load_subtasks(request)
    if any(getattr(task, "MULTIMODAL", False) for task in tasks.values()):
        raise Refusal("metric", "needs images or audio")
    subtasks = {name: choose_metric(task, request["metric"]) for name, task in tasks.items()}
    # The members of a group take turns in proportion to their sizes, so that its first items cover all of them.
    sizes = {name: len(task.eval_docs) for name, task in tasks.items()}
    order = sorted(((row + 0.5) / size, name, row) for name, size in sizes.items() for row in range(size))
    chosen, items = order[: request["limit"]], {}
    for name, count in Counter(name for _, name, _ in chosen).items():
        task = chat_task = tasks[name]
        plain = build_requests(task, request, count, is_chat=False)
        chat = None
        if task.OUTPUT_TYPE == "generate_until":
            if "kind" in request:
                chat_task = load_subtasks(request, is_chat=True)[name]
            chat = build_requests(chat_task, request, count, is_chat=True)
        for row, instances in plain.items():
            if chat and len(instances) > 1:
                raise Refusal("metric", "makes several kinds of request for one item")
            item = items[name, row] = {"subtask": name, **describe_item(chat_task, instances)}
            if chat:
                item["plain"] = describe_prompt(instances[0], request, is_chat=False)
                item["chat"] = describe_prompt(chat[row][0], request, is_chat=True)
            else:
                item["pairs"] = [instance.args for instance in instances]
    for _, name, row in chosen[:_TRIAL_ITEMS]:
        try_grading(tasks[name], subtasks[name], items[name, row])
    for name, task in tasks.items():
        subtasks[name]["first_doc"] = json.dumps(task.eval_docs[0], default=str)
    metrics = (f"{each['metric']},{each['filter']}".removesuffix(",none") for each in subtasks.values())
    configs, is_own = [task.config for task in tasks.values()], "kind" in request or "files" in request
    return {
        "metric": find_shared(metrics) or "mixed",
        "num_fewshot": max(config.num_fewshot or 0 for config in configs),
        "items_available": len(order),
        "dataset": None if is_own else find_shared(config.dataset_path for config in configs),
        "dataset_config": None if is_own else find_shared(config.dataset_name for config in configs),
        "split": None if is_own else find_shared(config.test_split or config.validation_split for config in configs),
        "subtasks": subtasks,
        "items": [{"number": number, **items[name, row]} for number, (_, name, row) in enumerate(chosen, 1)],
    }


if __name__ == "__main__":
    run(main)
