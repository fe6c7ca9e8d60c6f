"""Intercepts a model's matrix products, to estimate from their inputs and gradients what a weight error costs.

With gradients g whose covariance is the Fisher information, an error E in a matrix adds the sum of (g E x)^2 / 2 over
the tokens to the KL divergence. That sum is factored into a Hessian over the columns, and a weight for each row.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from quantship.formats.tuning.scripts import small_floats
from quantship.formats.tuning.scripts.hessians import Hessian, choose_fastest_dtype, make_hessians

Tensor = Any
LOOKUP, PRODUCT = "lookup", "product"
_SLAB_WEIGHTS = 1 << 25
_MATMULS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
_INPUT_LEVELS, _INPUT_STRIDE = 127, 8


class Curvature:
    """Accumulates one matrix's Hessian, or those of its experts. With a `block` of 0, it keeps only their diagonals."""

    def __init__(self, shape: tuple[int, ...], block: int, roundings: Iterable[str], device: Any, dtype: Any) -> None:
        shape = (1, *shape)[-3:]
        self.shares = torch.zeros(shape[:2], device=device)
        self.diagonals = torch.zeros(shape[::2], device=device)
        self.input_costs = {name: torch.zeros((), device=device) for name in roundings}
        """The cost of each way in which an engine may round the input."""
        self.hessian = make_hessians(shape, block, device, dtype) if block else None

    def add_product(self, expert: int, inputs: Tensor, gradients: Tensor) -> None:
        squares, sizes = gradients.square(), inputs.square().sum(1)
        self.shares[expert] += sizes.mean() * squares.sum(0)
        # Flatten the tokens' weights, or a few tokens would dominate the Hessian. The first token is exempt: every
        # text has one, and it is the attention sink.
        weights = squares.sum(1)
        evened = weights[1:].sqrt()
        weights[1:] = evened * (weights[1:] @ sizes[1:]) / (evened @ sizes[1:]).clamp(min=1e-30)
        self._add(expert, inputs * weights.sqrt()[:, None])

    def add_input_rounding(self, inputs: Tensor, their_gradients: Tensor) -> None:
        inputs, squares = inputs.reshape(their_gradients.shape), their_gradients.square()
        for name, cost in self.input_costs.items():
            cost += _INPUT_ROUNDINGS[name](inputs, squares)

    def add_lookup(self, tokens: Tensor, gradients: Tensor) -> None:
        self.shares[0].index_add_(0, tokens, gradients.square().sum(1))
        self._add(0, gradients)

    def join(self, other: "Curvature") -> None:
        for own, more in zip(self._sums(), other._sums(), strict=True):
            own += more
        if isinstance(self.hessian, Hessian) and isinstance(other.hessian, Hessian):
            self.hessian.join(other.hessian)

    def _sums(self) -> list[Tensor]:
        return [self.shares, self.diagonals, *self.input_costs.values()]

    def _add(self, expert: int, vectors: Tensor) -> None:
        self.diagonals[expert] += vectors.square().sum(0)
        if self.hessian:
            self.hessian.add(vectors, expert)


def _cost_in_blocks(size: int, inputs: Tensor, costs: Tensor) -> Tensor:
    """llama.cpp rounds an input to 8 bits in blocks, where one outlier coarsens a whole block."""
    if inputs.shape[1] % size:
        return 0
    steps = inputs.abs().reshape(-1, size).amax(1) / _INPUT_LEVELS
    return steps.square() @ costs.reshape(-1, size).sum(1) / 12


def _cost_in_floats(rounding: Callable[[Tensor, float], Tensor], most: int, inputs: Tensor, costs: Tensor) -> Tensor:
    """Round a sample of the tokens under a scale that holds the peak of all. The first token stands only for itself."""
    sample, scale = inputs[::_INPUT_STRIDE].contiguous(), float(inputs.abs().amax()) / most or 1
    by_token = ((rounding(sample, scale) - sample).square() * costs[::_INPUT_STRIDE]).sum(1)
    return by_token[0] + by_token[1:].sum() * (len(inputs) - 1) / max(1, len(sample) - 1)


_INPUT_ROUNDINGS = {
    "Q8/32": partial(_cost_in_blocks, 32),
    "Q8/256": partial(_cost_in_blocks, 256),
    "NVFP4": partial(_cost_in_floats, small_floats.round_to_nvfp4, small_floats.NVFP4_MAX),
    "FP8": partial(_cost_in_floats, small_floats.round_to_fp8, small_floats.E4M3_MAX),
}


class Products(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Runs matrix products with weights in main memory, which are cast on the device one slab at a time."""

    def __init__(self, block: int, roundings: Collection[str], cache_bytes: int, device: Any) -> None:
        super().__init__()
        self.block, self.roundings, self.cache_bytes, self.device = block, roundings, cache_bytes, device
        self.weights: Mapping[str, Tensor] = {}
        self.places: dict[int, tuple[str, int]] = {}
        self.curvatures: dict[tuple[str, str], Curvature] = {}
        """Keyed by the weight's name and its use (LOOKUP or PRODUCT)."""
        self._dtype = choose_fastest_dtype(device)
        self.is_in_the_layers = False
        self._cache: dict[tuple[int, int], Tensor] = {}

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.linear and args[1].ndim == 2 and not args[1].requires_grad:
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            product = _Product.apply(args[0].float(), args[1], self)
            return product if bias is None else product + bias
        if function is torch.addmm and not kwargs and args[2].data_ptr() in self.places:  # GPT-2's Conv1D
            return _Product.apply(args[1].float(), args[2].T, self) + args[0]
        if function is torch.nn.functional.embedding:
            return self._look_up(*args[:2])
        if function in _MATMULS:
            return self._multiply(*args)
        return function(*args, **kwargs)

    @property
    def dtype(self) -> Any:
        """The compute dtype: float32 outside the layers, because 16 bits lose the differences between large logits."""
        return self._dtype if self.is_in_the_layers else torch.float32

    def use(self, weights: Mapping[str, Tensor], *, is_a_layer: bool) -> None:
        """Measure these weights from now on. They are [rows, width], or [experts, rows, width]."""
        self.weights, self.is_in_the_layers = weights, is_a_layer
        self.places = {
            matrix.data_ptr(): (name, expert)
            for name, weight in weights.items()
            for expert, matrix in enumerate(weight if weight.ndim == 3 else [weight])
        }
        self._cache.clear()

    def curvature(self, weight: Tensor, use: str) -> tuple[Curvature, int] | None:
        if not (place := self.places.get(weight.data_ptr())):
            return None
        name, expert = place
        if (name, use) not in self.curvatures:
            shape = tuple(self.weights[name].shape)
            self.curvatures[name, use] = Curvature(shape, self.block, self.roundings, self.device, self.dtype)
        return self.curvatures[name, use], expert

    def slabs(self, weight: Tensor) -> Iterator[Tensor]:
        for slab in weight.split(max(1, _SLAB_WEIGHTS // weight.shape[1])):
            key = (slab.data_ptr(), slab.numel())
            if (widened := self._cache.get(key)) is None:
                widened = slab.to(self.device, self.dtype)
                has_room = widened.nbytes + sum(each.nbytes for each in self._cache.values()) <= self.cache_bytes
                if has_room and weight.data_ptr() in self.places:
                    self._cache[key] = widened
            yield widened

    def _multiply(self, left: Tensor, right: Tensor) -> Tensor:
        """Falcon writes `inputs @ weight.T`, and Mamba `weight @ inputs`."""
        if self._is_a_weight(right) and self._is_a_weight(right.T, is_upright=True):
            return _Product.apply(left.float(), right.T, self)
        if self._is_a_weight(left, is_upright=True) and right.ndim > 1:
            return _Product.apply(right.mT.float(), left, self).mT
        return torch.matmul(
            *(each.to(self.device).float() if self._is_a_weight(each) else each for each in (left, right))
        )

    def _is_a_weight(self, matrix: Tensor, *, is_upright: bool = False) -> bool:
        if matrix.ndim != 2 or not (place := self.places.get(matrix.data_ptr())):
            return False
        weight = self.weights[place[0]]
        return not is_upright or (matrix.shape, matrix.stride()) == (weight.shape[-2:], weight.stride()[-2:])

    def _look_up(self, tokens: Tensor, weight: Tensor) -> Tensor:
        vectors = weight[tokens.to(weight.device)].to(self.device).float()

        def note(gradients: Tensor) -> None:
            if found := self.curvature(weight, LOOKUP):
                found[0].add_lookup(tokens.flatten().to(self.device), gradients.flatten(0, -2))

        if torch.is_grad_enabled():
            vectors.requires_grad_().register_hook(note)
        return vectors.clone()  # a model may scale it in place


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, products: Products) -> Tensor:
        context.save_for_backward(inputs)
        context.weight, context.products = weight, products
        narrow = inputs.to(products.dtype)
        parts = [narrow @ slab.T for slab in products.slabs(weight)]
        return (torch.cat(parts, -1) if len(parts) > 1 else parts[0]).float()

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor, None, None]:
        (inputs,), first = context.saved_tensors, 0
        gradients = gradients.reshape(-1, gradients.shape[-1])
        result = gradients.new_zeros(len(gradients), inputs.shape[-1])
        for slab in context.products.slabs(context.weight):
            result += gradients[:, first : first + len(slab)].to(slab.dtype) @ slab
            first += len(slab)
        if len(gradients) and (found := context.products.curvature(context.weight, PRODUCT)):
            found[0].add_product(found[1], inputs.reshape(result.shape), gradients)
            found[0].add_input_rounding(inputs, result)
        return result.reshape(inputs.shape), None, None
