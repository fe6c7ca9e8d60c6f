"""Usage: measure_sensitivity.py CHECKPOINT REQUEST.

Estimates the KL divergence that each of a GGUF's matrices adds in each type, and writes NAME.pt with the factors of
its Hessian, for round_tensors.py.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from quantship.formats.gguf.tune.scripts import block_formats, curvature, gguf_rows, gptq, layerwise
from quantship.source.scripts import source_model
from quantship.source.scripts.calibration import read_chunks

Tensor = Any
EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
_SAMPLE_ROWS = 48
_SMALL_WEIGHTS = 1 << 22


def measure(checkpoint: Path, request: source_model.Request) -> dict[str, Any]:
    device, results = source_model.device(), {}
    model = source_model.load(checkpoint, request | {"memory": 0}).requires_grad_(False)
    chunks = read_chunks(checkpoint, request["text"], request["allow_code"])
    chunks = torch.tensor([chunk for chunk in chunks if len(chunk) == len(chunks[0])], device=device)
    matrices, weights = [gguf_rows.Matrix(**fields) for fields in request["matrices"]], dict(_list_matrices(model))
    matrices.sort(key=_model_order)
    matches = list(gguf_rows.find_matches(matrices, {name: each.flatten(0, -2) for name, each in weights.items()}))
    if sum(match.matrix.rows * match.matrix.width for match in matches) < request["least_weights"]:
        return {"tensors": {}}
    weights = {match.weight: weights[match.weight] for match in matches}
    free = source_model.count_free_gpu_bytes(request["memory"]) if device.type == "cuda" else request["memory"]
    cache_bytes = min(request["cache_bytes"], free - request["needs_bytes"])
    products = curvature.Products(weights, request["hessian_block"], cache_bytes, device)
    _move_other_tensors(model, products, device)

    def finish(uses: dict[str, set[str]]) -> None:
        """Finish the estimate for each matrix in `uses`, which maps its name to LOOKUP, PRODUCT or both."""
        for match in (match for match in matches if match.matrix.name in uses):
            keys = sorted((match.weight, use) for use in uses[match.matrix.name])
            if found := [products.curvatures[key] for key in keys if key in products.curvatures]:
                for other in found[1:]:
                    found[0].join(other)
                try:
                    results[match.matrix.name] = _estimate_damage(match, found[0], chunks.numel())
                except ArithmeticError as error:  # this matrix gets a default sensitivity instead
                    print(f"{match.matrix.name}: {error}")

    def next_stage(is_a_layer: bool) -> None:
        products.next_stage(is_a_layer)
        due = [m for m in matches if (m.weight, curvature.PRODUCT) in products.curvatures and _is_in_a_layer(m)]
        with torch._C.DisableTorchFunction():
            finish({match.matrix.name: {curvature.PRODUCT} for match in due})
        for name in {match.weight for match in due}:
            del products.curvatures[name, curvature.PRODUCT]

    with tempfile.TemporaryDirectory(dir=".") as scratch, torch.enable_grad(), products:
        layerwise.LayerwiseBackprop(model, list(source_model.layers_of(model)), chunks, Path(scratch)).run(next_stage)
    is_tied = all(matrix.name != OUTPUT for matrix in matrices)
    ends = {match.matrix.name: {curvature.PRODUCT} for match in matches if not _is_in_a_layer(match)}
    ends[EMBEDDING] = {curvature.LOOKUP, curvature.PRODUCT} if is_tied else {curvature.LOOKUP}
    finish(ends)
    return {"tensors": results}


def _model_order(matrix: gguf_rows.Matrix) -> tuple[bool, bool, int]:
    layer = int(matrix.name.split(".")[1]) if matrix.name.startswith("blk.") else -1
    return matrix.name != EMBEDDING, matrix.name == OUTPUT, layer


def _is_in_a_layer(match: gguf_rows.Match) -> bool:
    return match.matrix.name.startswith("blk.")


def _list_matrices(model: Any) -> Iterator[tuple[str, Tensor]]:
    for name, weight in model.named_parameters():
        if weight.ndim in (2, 3):
            is_transposed = type(model.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
            if not (rows := weight.T if is_transposed else weight).shape[-1] % 32:
                yield name, rows


def _move_other_tensors(model: Any, products: curvature.Products, device: Any) -> None:
    """Move the other tensors to the device in float32. Large ones, as of a vision tower, move only when used."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.data_ptr() not in products.places and (tensor.numel() <= _SMALL_WEIGHTS or tensor.ndim != 2):
            tensor.data = tensor.data.to(device, torch.float32 if tensor.is_floating_point() else None)


def _estimate_damage(match: gguf_rows.Match, sums: curvature.Curvature, tokens: int) -> dict[str, Any]:
    matrix, device = match.matrix, sums.shares.device
    if not sums.diagonals.isfinite().all():
        raise ArithmeticError("its gradients are not finite")
    own = match.rows.to(device)
    experts = own // sums.shares.shape[1]
    shares = (sums.shares / sums.shares.sum(1, keepdim=True).clamp(min=1e-30)).flatten()[own] * (own >= 0)
    if _is_in_a_layer(match):  # assume that rows which the converter fused on matter as much as the matched ones
        shares /= (own >= 0).float().mean()
    sizes = torch.cat([slab.to(device).float().square().sum(1) for slab in matrix.slabs()])
    # Sample rows in proportion to their likely share of the KL divergence, at even steps of the cumulative sum.
    odds = (shares * sizes * sums.diagonals.sum(1)[experts]).double() + 1e-200
    steps = (torch.arange(_SAMPLE_ROWS, device=device) + 0.5) / _SAMPLE_ROWS
    drawn = torch.searchsorted(odds.cumsum(0), steps * odds.sum())
    rows = matrix.take(drawn.tolist()).to(device).float()
    to_kld = (shares[drawn] * odds.sum() / odds[drawn] / (2 * tokens * _SAMPLE_ROWS)).float()
    factors = [gptq.factorize(block, tokens) for block in sums.columns]
    plain = importance = sums.diagonals[experts[drawn]]
    if factors:
        gptq.save_factors(factors, Path(f"{matrix.name}.pt"))
        # Compensation leaves each column about the error of plain rounding, at a lower cost.
        importance = torch.cat([factor.costs[factor.order.argsort()] for factor in factors]).expand_as(rows)

    def damage(kind: block_formats.Format, importance: Tensor) -> float:
        of_the_input = sums.input_costs[kind.block] * shares.sum() / len(sums.shares) / (2 * tokens)
        return float(to_kld @ gptq.plain_losses(kind, rows, importance) + of_the_input)

    kinds = (kind for kind in block_formats.FORMATS.values() if not matrix.width % kind.block)
    with torch.inference_mode():
        return {
            "source_name": match.weight,
            "damage": {kind.name: damage(kind, importance) for kind in kinds},
            "plain": damage(block_formats.FORMATS["Q4_0"], plain),
        }


if __name__ == "__main__":
    source_model.run(measure)
