"""Usage: emulate_top_tokens.py CHECKPOINT REQUEST, in a toolchain with torch.

Writes the emulated export's likeliest tokens to result.json, with and without quantized activations.
"""

from contextlib import nullcontext

import torch

from quantship.formats.modelopt.scripts.quantized_model import Matrix, QuantizedModel, RoundedPass
from quantship.source.scripts import source_model
from quantship.source.scripts.layered_model import open_layered


def list_top_tokens(model, request, make_mode):
    def predict(tokens):
        with make_mode():
            logits = model.compute_logits(tokens, len(tokens) // 2, model.model.config.vocab_size)
        values, top = torch.from_numpy(logits).log_softmax(-1).topk(request["top"])
        return [dict(zip(*row, strict=True)) for row in zip(top.tolist(), values.tolist(), strict=True)]

    return [row for rows in model.map(predict, request["chunks"]) for row in rows]


def work(checkpoint, request):
    model = open_layered(checkpoint, request)
    quantized = QuantizedModel(model, [Matrix(**matrix) for matrix in request["matrices"]])
    quantized.load_export()
    modes = {"weights only": nullcontext, "emulated": lambda: RoundedPass(quantized)}
    return {name: list_top_tokens(model, request, make_mode) for name, make_mode in modes.items()}


source_model.run(work)
