"""Writes the source's next-token distributions as reference.npz. For a fork, also in llama-perplexity's format."""

import struct
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from quantship.corpus.scripts import render_corpus
from quantship.source.scripts import divergence, source_model
from quantship.source.scripts.layered_model import LayeredModel, open_layered

# llama-perplexity keeps this range of log probabilities, in 16 bits.
TOOLS_RANGE, TOOLS_STEPS = 16, 65535


def write_header(file: BinaryIO, chunks: list[list[int]], vocab_size: int) -> None:
    file.write(struct.pack("<8siii", b"_logits_", len(chunks[0]), vocab_size, len(chunks)))
    file.write(np.array(chunks, "<i4").tobytes())


def write_rows(file: BinaryIO, logits: divergence.Array) -> None:
    for log_p in map(divergence.log_softmax, logits):
        lowest = max(log_p.min(), log_p.max() - TOOLS_RANGE)
        step = (log_p.max() - lowest) / TOOLS_STEPS
        codes = np.rint(np.maximum(log_p - lowest, 0) / (step or 1)).astype("<u2")
        file.write(struct.pack("<ff", step, lowest) + np.pad(codes, (0, len(codes) % 2)).tobytes())


def measure_own_perplexity(model: LayeredModel, checkpoint: Path, request: dict[str, Any]) -> float:
    """Use the source's own tokenizer, since the ids from a GGUF with a wrong vocabulary would be nonsense to it."""
    tokenizer = render_corpus.load_tokenizer(checkpoint, request["allow_code"])
    tokens = tokenizer.encode(Path(request["text"]).read_text(encoding="utf-8"))[: len(request["chunks"][0])]
    first = len(tokens) // 2
    logits, actual = (
        model.compute_logits(tokens, first, max(request["vocab_size"], len(tokenizer))),
        tokens[first + 1 :],
    )
    return divergence.perplexity(divergence.log_softmax(logits)[np.arange(len(actual)), actual])


class Rounding:
    """Measures the KL divergence that rounding to BF16 causes, if any matrix that it has inspected has more bits."""

    def __init__(self) -> None:
        self.is_lossy = False

    def inspect(self, weights: list[Any]) -> None:
        # A float32 is a BF16 with 16 more bits. On a little-endian machine, these come first.
        self.is_lossy = self.is_lossy or any(
            weight.data.reshape(-1).view(torch.int16)[::2].any() for weight in weights if weight.is_floating_point()
        )

    def measure_kld(self, model: LayeredModel, reference: divergence.Columns) -> float:
        if not self.is_lossy:
            return 0.0
        model.edit_weights(round_to_bf16)
        return model.measure_kld(reference)


def round_to_bf16(weights: list[Any]) -> None:
    for weight in weights:
        if weight.is_floating_point():
            weight.data.copy_(weight.data.bfloat16())


def write_reference(model: LayeredModel, request: dict[str, Any]) -> divergence.Columns:
    chunks, vocab_size = request["chunks"], request["vocab_size"]
    first = len(chunks[0]) // 2  # as llama-perplexity scores
    if request["is_for_tools"]:
        with Path("reference.logits").open("wb") as file:
            write_header(file, chunks, vocab_size)
            reference = model.compute_reference(chunks, first, vocab_size, partial(write_rows, file))
    else:
        reference = model.compute_reference(chunks, first, vocab_size)
    np.savez_compressed("reference.npz", allow_pickle=False, **reference)
    return reference


def work(checkpoint: Path, request: dict[str, Any]) -> dict[str, Any]:
    model, rounding = open_layered(checkpoint, request), Rounding()
    model.edit_weights(rounding.inspect)
    facts = {"has_own_code": source_model.has_own_code(checkpoint)}
    try:
        reference = write_reference(model, request)
        perplexity = divergence.perplexity(reference["log_likelihood"])
        own = perplexity if perplexity < request["chance"] else measure_own_perplexity(model, checkpoint, request)
    except divergence.NotFiniteError:
        return facts | {"is_finite": False}
    figures = {"positions": len(reference["tokens"]), "perplexity": perplexity, "own_perplexity": own}
    return facts | figures | {"is_finite": True, "rounding_kld": rounding.measure_kld(model, reference)}


if __name__ == "__main__":
    source_model.run(work)
