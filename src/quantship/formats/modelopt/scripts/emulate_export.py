"""Scores an export, and then its control, against a reference.npz or else against the source itself."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quantship.formats.modelopt.scripts.quantized_model import Matrix, QuantizedModel, RoundedPass
from quantship.source.scripts import divergence, source_model, source_reference
from quantship.source.scripts.divergence import Columns
from quantship.source.scripts.layered_model import LayeredModel, open_layered

# The control runs on every chunk only if the export has over this many times its KL divergence on a sampled one.
SUSPECT_RATIO = 1.4
# The unquantized model must be within this median KL divergence of the reference, on its first positions.
_SAME_MODEL_KLD, _SAME_MODEL_POSITIONS = 0.05, 32


def matches_reference(model: LayeredModel, reference: Columns) -> bool:
    chunks = reference["chunks"]
    positions = len(reference["tokens"]) // len(chunks)
    count = min(positions, _SAME_MODEL_POSITIONS)
    start = {name: reference[name][:count] for name in ("tokens", "log_p", "log_rest")}
    start |= {"chunks": chunks[:1, : chunks.shape[1] - positions + count], "vocab_size": reference["vocab_size"]}
    (compared,) = model.map(partial(model.compare, start), [0])
    return bool(np.median(compared["kld"]) <= _SAME_MODEL_KLD)


def score(quantized: QuantizedModel, reference: Columns, numbers: list[int]) -> dict[int, tuple[Columns, RoundedPass]]:
    """Score these chunks in one pass over the layers."""
    likelihoods = reference["log_likelihood"].reshape(len(reference["chunks"]), -1)

    def score_chunk(number: int) -> tuple[Columns, RoundedPass]:
        with RoundedPass(quantized) as rounded:
            compared = quantized.layered.compare(reference, number)
        rounded.require_rounded_inputs()
        return compared | {"reference_log_likelihood": likelihoods[number]}, rounded

    return dict(zip(numbers, quantized.layered.map(score_chunk, numbers), strict=True))


def score_control(quantized: QuantizedModel, reference: Columns, export: list[Columns]) -> dict[int, Columns]:
    """Score the chunks on which the export is worst and typical, and the others only if it is suspect on those.

    Damage that is confined to some text shows on the worst chunk, and damage that is spread out shows on both.
    """
    ranked = sorted(range(len(export)), key=lambda number: -export[number]["kld"].mean())
    scores = score(quantized, reference, sorted({ranked[0], ranked[len(ranked) // 2]}))
    if any(export[number]["kld"].mean() > SUSPECT_RATIO * own["kld"].mean() for number, (own, _) in scores.items()):
        scores |= score(quantized, reference, [number for number in ranked if number not in scores])
    return {number: columns for number, (columns, _) in scores.items()}


def work(checkpoint: Path, request: source_model.Request) -> dict[str, Any]:
    model = open_layered(checkpoint, request)
    quantized = QuantizedModel(model, [Matrix(**matrix) for matrix in request["matrices"]])
    if request["reference"]:
        reference = dict(np.load(request["reference"]))
        if not matches_reference(model, reference):
            raise source_model.NotEmulableError("the source's logits in transformers differ from the baseline's")
    else:
        reference = source_reference.compute_reference(model, checkpoint, request)
    quantized.load_export()
    try:
        scores = score(quantized, reference, list(range(len(reference["chunks"])))).values()
    except divergence.NotFiniteError:
        return {"is_finite": False}
    export, passes = [columns for columns, _ in scores], [rounded for _, rounded in scores]
    quantized.load_control()
    control = score_control(quantized, reference, export)
    return {
        "is_finite": True,
        "export": divergence.summarize(**divergence.join(export)),
        "control": divergence.summarize(**divergence.join(control.values())),
        "paired_kld": float(divergence.join(export[number] for number in control)["kld"].mean()),
        "input_peaks": {
            name: float(np.median([each.input_peaks[name] for each in passes])) for name in passes[0].input_peaks
        },
        "rounded_caches": len(passes[0].rounded_caches),
    }


if __name__ == "__main__":
    source_model.run(work)
