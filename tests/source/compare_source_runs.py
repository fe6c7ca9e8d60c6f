"""Usage: compare_source_runs.py FOLDER CHECKPOINT..., in a toolchain with torch.

Runs the scripts for the source's answers, embeddings and reranking scores by layer, and then on the whole model with
one text after another. Writes both results to FOLDER/result.json.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformers

from quantship.source.scripts import source_model
from quantship.source.scripts.layered_model import open_layered
from quantship.stages.scripts import source_answers, source_retrieval

REQUEST = {"allow_code": True, "weight_bytes": 1, "memory": 0}  # no room to fall back on the whole model
TEXTS = ["Why is the sky blue?", "Air scatters blue light more than red light.", "Hi"]
RANKINGS = [(TEXTS[0], TEXTS[1:]), (TEXTS[2], TEXTS)]
ANSWERS = {"prompts": TEXTS, "is_chat": False, "max_tokens": 5, "sampling": {"temperature": 0.7, "top_k": 40}}


def open_whole(checkpoint, request, load=source_model.load):
    model = load(checkpoint, request, torch.float32)
    return SimpleNamespace(model=model, device=model.device, map=lambda work, items: list(map(work, items)))


def compare(script, checkpoint, request):
    opened = []

    def open_and_keep(*arguments):
        opened.append(open_layered(*arguments))
        return opened[0]

    with patch.object(script, "open_layered", open_and_keep):
        by_layer = script.work(checkpoint, REQUEST | request)
    with patch.object(script, "open_layered", open_whole):
        whole = script.work(checkpoint, REQUEST | request)
    return {"by layer": by_layer, "whole": whole, "reads of a layer": opened[0].reads / len(opened[0].layers)}


def write_models(folder, tokenizer_folder):
    """Write a BERT reranker that reads token types, and a Qwen3."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder, trust_remote_code=False)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"initializer_range": 0.2}
    qwen = transformers.Qwen3Config(vocab_size=len(tokenizer), num_key_value_heads=1, head_dim=16, **sizes)
    transformers.Qwen3ForCausalLM(qwen).bfloat16().save_pretrained(folder / "qwen")
    tokenizer.save_pretrained(folder / "qwen")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(TEXTS).lower().split()))]
    bert = transformers.BertConfig(vocab_size=len(words), num_labels=1, **sizes)
    transformers.BertForSequenceClassification(bert).save_pretrained(folder / "bert")
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder / "bert")


def compare_all(folder, checkpoints):
    write_models(folder, checkpoints[0])
    embed = {"method": "embed", "texts": TEXTS, "dense_folders": []}
    requests = {
        "bert embeddings": embed | {"pooling": "mean"},
        "qwen embeddings": embed | {"pooling": "last"},
        "bert scores": {"method": "classify", "rankings": RANKINGS, "key_mapping": None},
        "qwen scores": {"method": "yes or no", "rankings": RANKINGS},
    }
    results = {name: compare(source_retrieval, folder / name.split()[0], each) for name, each in requests.items()}
    return results | {path.name: compare(source_answers, path, ANSWERS) for path in checkpoints}


if __name__ == "__main__":
    folder, *checkpoints = map(Path, sys.argv[1:])
    torch.manual_seed(0)
    with torch.no_grad():
        (folder / "result.json").write_text(json.dumps(compare_all(folder, checkpoints)))
