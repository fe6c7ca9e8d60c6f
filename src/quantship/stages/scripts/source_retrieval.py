"""Embeds texts, or scores queries against passages, with the source in transformers and as sentence-transformers does.

Usage: source_retrieval.py CHECKPOINT REQUEST
"""

import json
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from quantship.source.scripts import source_model
from quantship.source.scripts.layered_model import LayeredModel, open_layered
from quantship.source.scripts.source_model import Request

# From the model card of Qwen3-Reranker.
_YES_NO_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web '
    "search query, retrieve relevant passages that answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def open_model(model_class: Any, checkpoint: Path, request: Request, **options: Any) -> LayeredModel:
    def load(checkpoint: Path, request: Request, dtype: Any) -> Any:
        model, report = model_class.from_pretrained(
            checkpoint, dtype=dtype, trust_remote_code=request["allow_code"], output_loading_info=True, **options
        )
        # An embedding model does not use BERT's pooler, and is often saved without it.
        source_model.require_all_weights(
            {"missing_keys": [key for key in report["missing_keys"] if not key.startswith("pooler")]}
        )
        # A decoder would keep every layer's keys and values for each waiting text.
        model.config.get_text_config().use_cache = False
        return model.eval()

    source_model.require_known_architecture(checkpoint)
    return open_layered(checkpoint, request, load)


def list_pairs(request: Request) -> list[tuple[str, str]]:
    return [(query, passage) for query, passages in request["rankings"] for passage in passages]


def group_by_query(scores: Iterable[float], request: Request) -> list[list[float]]:
    remaining = iter(scores)
    return [list(islice(remaining, len(passages))) for _, passages in request["rankings"]]


def apply_dense(folder: Path, vectors: Any) -> Any:
    weights = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    activation = json.loads((folder / "config.json").read_bytes()).get("activation_function", "Tanh")
    vectors = torch.nn.functional.linear(vectors, weights["linear.weight"], weights.get("linear.bias"))
    return getattr(torch.nn, activation.rpartition(".")[2])()(vectors)


def embed(checkpoint: Path, request: Request, tokenizer: Any) -> dict[str, Any]:
    layered = open_model(transformers.AutoModel, checkpoint, request)

    def pool(text: str) -> Any:  # one at a time, so that there is no padding to get wrong
        states = layered.model(**tokenizer(text, return_tensors="pt").to(layered.device)).last_hidden_state[0].cpu()
        return {"mean": states.mean(0), "cls": states[0], "last": states[-1]}[request["pooling"]].clone()

    vectors = torch.stack(layered.map(pool, request["texts"]))
    for folder in request["dense_folders"]:
        vectors = apply_dense(checkpoint / folder, vectors)
    return {"rows": vectors.tolist()}


def ask_yes_or_no(checkpoint: Path, request: Request, tokenizer: Any) -> dict[str, Any]:
    layered = open_model(transformers.AutoModelForCausalLM, checkpoint, request)
    answers = tokenizer.convert_tokens_to_ids(["yes", "no"])

    def score(pair: tuple[str, str]) -> float:
        inputs = tokenizer(_YES_NO_PROMPT.format(*pair), add_special_tokens=False, return_tensors="pt")
        return float(layered.model(**inputs.to(layered.device), logits_to_keep=1).logits[0, -1, answers].softmax(0)[0])

    return {"rows": group_by_query(layered.map(score, list_pairs(request)), request)}


def classify(checkpoint: Path, request: Request, tokenizer: Any) -> dict[str, Any]:
    """Also score the pairs with every token of type 0, if the model has a second type for the passage."""
    options = {"key_mapping": request["key_mapping"]} if request["key_mapping"] else {}
    layered = open_model(transformers.AutoModelForSequenceClassification, checkpoint, request, **options)

    def score(inputs: list[Any]) -> list[list[float]]:
        return group_by_query(layered.map(lambda each: float(layered.model(**each).logits[0, 0]), inputs), request)

    pairs = [tokenizer(*pair, return_tensors="pt").to(layered.device) for pair in list_pairs(request)]
    has_types = "token_type_ids" in pairs[0] and pairs[0]["token_type_ids"].any()
    with_one_type = score([{"input_ids": pair["input_ids"]} for pair in pairs]) if has_types else None
    return {"rows": score(pairs), "with_one_type": with_one_type}


def work(checkpoint: Path, request: Request) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=request["allow_code"])
    method = {"embed": embed, "yes or no": ask_yes_or_no, "classify": classify}[request["method"]]
    return method(checkpoint, request, tokenizer)


if __name__ == "__main__":
    source_model.run(work)
