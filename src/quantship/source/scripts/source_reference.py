"""Writes the source's next-token distributions on the evaluation text, cut by its own tokenizer, as reference.npz."""

from pathlib import Path
from typing import Any

import numpy as np

from quantship.source.scripts import divergence, source_model
from quantship.source.scripts.calibration import read_chunks
from quantship.source.scripts.layered_model import LayeredModel, open_layered


def compute_reference(model: LayeredModel, checkpoint: Path, request: source_model.Request) -> divergence.Columns:
    text = request["text"]
    chunks = [ids for ids in read_chunks(checkpoint, text, request["allow_code"]) if len(ids) == text["chunk_tokens"]]
    return model.compute_reference(chunks, text["first_scored"], len(model.model.get_input_embeddings().weight))


def work(checkpoint: Path, request: source_model.Request) -> dict[str, Any]:
    try:
        reference = compute_reference(open_layered(checkpoint, request), checkpoint, request)
    except divergence.NotFiniteError:
        return {"is_finite": False}
    np.savez_compressed("reference.npz", allow_pickle=False, **reference)
    perplexity = divergence.perplexity(reference["log_likelihood"])
    return {"is_finite": True, "positions": len(reference["tokens"]), "perplexity": perplexity}


if __name__ == "__main__":
    source_model.run(work)
