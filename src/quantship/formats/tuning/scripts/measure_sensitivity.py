"""Usage: measure_sensitivity.py CHECKPOINT REQUEST.

Estimates the KL divergence that each matrix adds in each of a format's types. On request, it also writes each one's
Hessian as NAME.pt, for compensated rounding.
"""

import statistics
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from quantship.formats.tuning.scripts import block_formats, curvature, gptq, hessians, layerwise, small_floats
from quantship.formats.tuning.scripts.stored_matrices import Matcher, Matrix, locate_rows
from quantship.source.scripts import source_model
from quantship.source.scripts.calibration import read_chunks
from quantship.source.scripts.layer_reader import CheckpointReader

Tensor = Any
# By format and type: the weights' grid, the multiple that a row's length must be, and the rounding of the inputs.
_TYPES: dict[str, dict[str, tuple[gptq.Grid, int, str | None]]] = {
    "gguf": {name: (kind, kind.block, f"Q8/{kind.block}") for name, kind in block_formats.FORMATS.items()},
    "modelopt": {
        "W4A4": (small_floats.Nvfp4Grid(), small_floats.BLOCK, "NVFP4"),
        "W4A16": (small_floats.Nvfp4Grid(), small_floats.BLOCK, None),
        "W8A8": (small_floats.Fp8Grid(), small_floats.BLOCK, "FP8"),
    },
}
_SAMPLE_ROWS, _SAMPLE_EXPERTS = 48, 3
_SMALL_WEIGHTS = 1 << 22


class _UnmatchedError(Exception):
    """Most matrices are not among the model's weights."""


def measure(checkpoint: Path, request: source_model.Request) -> dict[str, Any]:
    estimator = _Estimator(*_load_model(checkpoint, request), request)
    chunks, weights = mix_texts([read_chunks(checkpoint, text, request["allow_code"]) for text in request["texts"]])
    try:
        return {"tensors": estimator.run(torch.tensor(chunks, device=source_model.device()), weights)}
    except _UnmatchedError:
        return {"tensors": {}}


def mix_texts(texts: list[list[list[int]]]) -> tuple[list[list[int]], list[float]]:
    """Return the texts' whole chunks, and a weight for each, with a mean of 1.

    The first text counts at least as much as each other one: only it has chat turns and tool calls. The chunks are
    interleaved, since an expert keeps only its first inputs.
    """
    texts = [[chunk for chunk in text if len(chunk) == len(texts[0][0])] for text in texts]
    placed = sorted(
        (number / len(text), min(1, len(texts[0]) / len(text)), chunk)
        for text in texts
        for number, chunk in enumerate(text)
    )
    mean = statistics.fmean(weight for _, weight, _ in placed)
    return [chunk for *_, chunk in placed], [weight / mean for _, weight, _ in placed]


def _load_model(checkpoint: Path, request: source_model.Request) -> tuple[Any, CheckpointReader | None]:
    """transformers memory-maps most weights, but stacks experts in memory. Those are read one layer at a time."""
    request = request | {"memory": 0}
    if request["reads_by_layer"]:
        reader = CheckpointReader()
        try:
            with reader.leaving_out_layers():
                return source_model.load(checkpoint, request), reader
        except (AttributeError, ImportError, TypeError) as error:
            # A recipe may pin an older transformers, which has another loader and stacks nothing.
            print(f"The model is memory-mapped, since reading it by layer failed: {error!r}")
    return source_model.load(checkpoint, request), None


class _Estimator:
    """Loads each layer in its turn, and finishes its matrices' estimates as the backward pass leaves it."""

    def __init__(self, model: Any, reader: CheckpointReader | None, request: source_model.Request) -> None:
        self.model, self.reader, self.request = model.requires_grad_(False), reader, request
        self.layers, self.device = list(source_model.layers_of(model)), source_model.device()
        self.names = {module: name for name, module in model.named_modules()}
        self.matcher = Matcher([Matrix(**fields) for fields in request["matrices"]])
        self.types = _TYPES[request["format"]]
        free = request["memory"]
        if self.device.type == "cuda":
            free = source_model.count_free_gpu_bytes(free)
        cache_bytes = min(request["cache_bytes"], free - request["needs_bytes"])
        roundings = {rounding for *_, rounding in self.types.values() if rounding}
        self.products = curvature.Products(request["hessian_block"], roundings, cache_bytes, self.device)
        self.results: dict[str, dict[str, Any]] = {}
        self.seen: set[Any] = set()
        self.layer: Any = None
        self.tokens = 0
        inside = {module for layer in self.layers for module in layer.modules()}
        self.outer = self._prepare(model, [module for module in self.names if module not in inside])

    def run(self, chunks: Tensor, weights: list[float]) -> dict[str, dict[str, Any]]:
        self.tokens = chunks.numel()
        with tempfile.TemporaryDirectory(dir=".") as scratch, torch.enable_grad(), self.products:
            backprop = layerwise.LayerwiseBackprop(self.model, self.layers, chunks, Path(scratch), self._enter)
            backprop.record()
            self.matcher.claim_copies()
            if sum(torch.Size(matrix.shape).numel() for matrix in self.matcher.weights) < self.request["least_weights"]:
                raise _UnmatchedError
            backprop.run(weights)
        self._finish(self.outer)
        return self.results

    def _enter(self, layer: Any) -> None:
        """Move on to a layer, or with None to the embedding and the head."""
        with torch._C.DisableTorchFunction():
            self._finish({name: each for name, each in self.products.weights.items() if name not in self.outer})
            self.products.use(self.outer, is_a_layer=False)
            if self.reader and self.layer is not None:
                self.reader.unload(self.layer)
            self.layer = layer
            if layer is not None:
                if self.reader:
                    self.reader.load(layer, "cpu")
                weights = self._prepare(layer.requires_grad_(False), list(layer.modules()))
                self.products.use(self.outer | weights, is_a_layer=True)

    def _prepare(self, part: Any, modules: list[Any]) -> dict[str, Tensor]:
        """Return the weights that are matrices of the request, and move the other tensors to the device in float32."""
        weights = self._list_weights(modules)
        if part not in self.seen:
            self.seen.add(part)
            self.matcher.claim(weights)
        matched = set(self.matcher.weights.values())
        weights = {name: weight for name, weight in weights.items() if name in matched}
        staying = {weight.data_ptr() for weight in weights.values()}
        for module in modules:
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                # Large ones, as of a vision tower, move only when used.
                if tensor.data_ptr() not in staying and (tensor.numel() <= _SMALL_WEIGHTS or tensor.ndim != 2):
                    tensor.data = tensor.data.to(self.device, torch.float32 if tensor.is_floating_point() else None)
        return weights

    def _list_weights(self, modules: Iterable[Any]) -> dict[str, Tensor]:
        found: dict[int, tuple[str, Tensor]] = {}
        for module in modules:
            for name, weight in module.named_parameters(self.names[module], recurse=False):
                rows = weight.T if type(module).__name__ == "Conv1D" and weight.ndim == 2 else weight
                if weight.ndim in (2, 3) and weight.numel() and not rows.shape[-1] % small_floats.BLOCK:
                    found.setdefault(id(weight), (name, rows))
        return dict(found.values())

    def _finish(self, weights: dict[str, Tensor]) -> None:
        sums = self.products.curvatures
        for matrix, name in self.matcher.weights.items():
            if name in weights and (found := [sums[name, use] for use in matrix.uses if (name, use) in sums]):
                for other in found[1:]:
                    found[0].join(other)
                try:
                    self.results[matrix.name] = self._estimate(matrix, weights[name], found[0], name in self.outer)
                except ArithmeticError as error:  # this matrix gets a default sensitivity instead
                    print(f"{matrix.name}: {error}")
        for key in [key for key in sums if key[0] in weights]:
            del sums[key]

    def _estimate(self, matrix: Matrix, weight: Tensor, sums: curvature.Curvature, is_outer: bool) -> dict[str, Any]:
        if not sums.diagonals.isfinite().all():
            raise ArithmeticError("its gradients are not finite")
        own = locate_rows(matrix, weight).to(self.device)
        experts = own // sums.shares.shape[1]
        shares = (sums.shares / sums.shares.sum(1, keepdim=True).clamp(min=1e-30)).flatten()[own] * (own >= 0)
        if not is_outer:  # assume that rows which the converter fused on matter as much as the matched ones
            shares /= (own >= 0).float().mean()
        sizes = torch.cat([slab.to(self.device).float().square().sum(1) for slab in matrix.slabs()])
        # Sample rows in proportion to their likely share of the KL divergence, at even steps of the cumulative sum.
        odds = (shares * sizes * sums.diagonals.sum(1)[experts]).double() + 1e-200
        steps = (torch.arange(_SAMPLE_ROWS, device=self.device) + 0.5) / _SAMPLE_ROWS
        drawn = torch.searchsorted(odds.cumsum(0), steps * odds.sum())
        rows = matrix.take(drawn.tolist()).to(self.device).float()
        to_kld = (shares[drawn] * odds.sum() / odds[drawn] / (2 * self.tokens * _SAMPLE_ROWS)).float()
        plain = sums.diagonals[experts[drawn]]
        compensated = self._compute_costs(matrix, sums, plain, experts[drawn])
        input_share = shares.sum() / len(sums.shares) / (2 * self.tokens)
        damage = {}
        for name, (grid, multiple, rounding) in self.types.items():
            if not matrix.shape[2] % multiple:
                of_the_input = sums.input_costs[rounding] * input_share if rounding else 0
                with torch.inference_mode():
                    damage[name] = float(to_kld @ gptq.plain_losses(grid, rows, compensated) + of_the_input)
        return damage

    def _compute_costs(self, matrix: Matrix, sums: curvature.Curvature, plain: Tensor, experts: Tensor) -> Tensor:
        """Return the cost of each weight's error. Compensation leaves about as much error, at a lower cost."""
        hessian, path = sums.hessian, Path(f"{matrix.name}.pt")
        if hessian is None:
            return plain
        if isinstance(hessian, hessians.Hessian):
            factors = hessian.factorize()
            if self.request["saves_hessians"]:
                hessians.save_factors(factors, path)
            return torch.cat([factor.costs[0, factor.order[0].argsort()] for factor in factors]).expand_as(plain)
        if self.request["saves_hessians"] and matrix.shape[0] == len(hessian.samples):
            hessian.save(path)
        chosen = experts[:: _SAMPLE_ROWS // _SAMPLE_EXPERTS].clamp(min=0).tolist()
        return plain * sum(map(hessian.estimate_gain, chosen)) / len(chosen)


if __name__ == "__main__":
    source_model.run(measure)
