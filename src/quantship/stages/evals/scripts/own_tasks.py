"""Defines the lm-eval tasks for the three kinds of item in a user's JSONL file. No text is read as a template."""

from typing import Any

import datasets
from lm_eval.api.task import ConfigurableTask

from quantship.stages.evals.scripts.matching import is_right

_MAX_TOKENS = 512


def make_own_task(kind: str, rows: list[dict[str, Any]], *, is_chat: bool) -> Any:
    config: dict[str, Any] = {
        "task": "own",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "fewshot_split": "test",
    }
    metrics = ["acc"]
    if kind == "choice":
        metrics.append("acc_norm")
        config |= {"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"}
        config["output_type"] = "multiple_choice"
    elif kind == "continuation":
        config |= {"doc_to_text": "context", "doc_to_target": lambda doc: f" {doc['continuation']}"}
        config |= {"output_type": "loglikelihood", "target_delimiter": ""}
    else:
        # A base model never ends its answer, and goes on to write further questions.
        stop = [] if is_chat else ["\n\n", "\nQuestion:"]
        config |= {
            "output_type": "generate_until",
            "doc_to_text": "question" if is_chat else lambda doc: f"Question: {doc['question']}\nAnswer:",
            "doc_to_target": "solution",
            "generation_kwargs": {"until": stop, "do_sample": False, "max_gen_toks": _MAX_TOKENS},
            "process_results": lambda doc, replies: {"acc": float(is_right(replies[0], doc["answers"]))},
        }
    config["metric_list"] = [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in metrics]
    return ConfigurableTask(config=config)
