"""Embeds texts, or scores queries against passages, with the source in transformers and as sentence-transformers does.

Usage: source_retrieval.py CHECKPOINT REQUEST
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from quantship.source.scripts import source_model
from quantship.source.scripts.source_model import Request

# From the model card of Qwen3-Reranker.
_YES_NO_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web '
    "search query, retrieve relevant passages that answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def load(model_class: Any, checkpoint: Path, request: Request, **options: Any) -> Any:
    config = json.loads((checkpoint / "config.json").read_bytes())
    if source_model.has_own_code(checkpoint) and not config.get("auto_map"):
        version = transformers.__version__
        raise source_model.UnknownArchitectureError(f"version {version} has no {config.get('model_type')}")
    fits = 2 * request["weight_bytes"] <= source_model.SHARE_FOR_WEIGHTS * request["memory"]
    model, report = model_class.from_pretrained(
        checkpoint,
        dtype=torch.float32 if fits else "auto",
        trust_remote_code=request["allow_code"],
        output_loading_info=True,
        **options,
    )
    # An embedding model does not use BERT's pooler, and is often saved without it.
    source_model.require_all_weights(
        {"missing_keys": [k for k in report["missing_keys"] if not k.startswith("pooler")]}
    )
    return model.eval().to(source_model.device() if source_model.fits_the_gpu(model, request["memory"]) else "cpu")


def apply_dense(folder: Path, vectors: Any) -> Any:
    weights = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    activation = json.loads((folder / "config.json").read_bytes()).get("activation_function", "Tanh")
    vectors = torch.nn.functional.linear(vectors, weights["linear.weight"], weights.get("linear.bias"))
    return getattr(torch.nn, activation.rpartition(".")[2])()(vectors)


def embed(checkpoint: Path, request: Request, tokenizer: Any) -> dict[str, Any]:
    model, pooled = load(transformers.AutoModel, checkpoint, request), []
    for number, text in enumerate(request["texts"]):  # one at a time, so that there is no padding to get wrong
        print(f"[{number}/{len(request['texts'])}]")
        states = model(**tokenizer(text, return_tensors="pt").to(model.device)).last_hidden_state[0].float().cpu()
        pooled.append({"mean": states.mean(0), "cls": states[0], "last": states[-1]}[request["pooling"]])
    vectors = torch.stack(pooled)
    for folder in request["dense_folders"]:
        vectors = apply_dense(checkpoint / folder, vectors)
    return {"rows": vectors.tolist()}


def ask_yes_or_no(checkpoint: Path, request: Request, tokenizer: Any) -> dict[str, Any]:
    model = load(transformers.AutoModelForCausalLM, checkpoint, request)
    answers = tokenizer.convert_tokens_to_ids(["yes", "no"])

    def score(query: str, passage: str) -> float:
        inputs = tokenizer(_YES_NO_PROMPT.format(query, passage), add_special_tokens=False, return_tensors="pt")
        return float(model(**inputs.to(model.device), logits_to_keep=1).logits[0, -1, answers].float().softmax(0)[0])

    return {"rows": [[score(query, passage) for passage in passages] for query, passages in request["rankings"]]}


def classify(checkpoint: Path, request: Request, tokenizer: Any) -> dict[str, Any]:
    """Also score the pairs with every token of type 0, if the model has a second type for the passage."""
    options = {"key_mapping": request["key_mapping"]} if request["key_mapping"] else {}
    model = load(transformers.AutoModelForSequenceClassification, checkpoint, request, **options)
    rows, with_one_type = [], []
    for query, passages in request["rankings"]:
        pairs = [tokenizer(query, passage, return_tensors="pt").to(model.device) for passage in passages]
        rows.append([float(model(**pair).logits[0, 0]) for pair in pairs])
        if "token_type_ids" in pairs[0] and pairs[0]["token_type_ids"].any():
            with_one_type.append([float(model(input_ids=pair["input_ids"]).logits[0, 0]) for pair in pairs])
    return {"rows": rows, "with_one_type": with_one_type or None}


def work(checkpoint: Path, request: Request) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=request["allow_code"])
    method = {"embed": embed, "yes or no": ask_yes_or_no, "classify": classify}[request["method"]]
    return method(checkpoint, request, tokenizer)


if __name__ == "__main__":
    source_model.run(work)
