"""Rounds a layer's weights to NVFP4 or FP8 with error compensation, from the inputs that ModelOpt calibrates on.

The weights are replaced by values that the format holds exactly, so ModelOpt packs them without rounding again. All
global scales are powers of two: fused layers can then share the largest of theirs, and keep their values.
"""

import functools
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor

from quantship.formats.tuning.scripts import gptq, hessians, small_floats

Tensor = Any
_CPU_ROWS_PER_THREAD = 2048
_SLAB_WEIGHTS = 1 << 18
# An attention sink's activations are thousands of times the usual size. Unbounded, they would be all of the Hessian.
_MOST_TOKEN_WEIGHT = 32
# The audit allows 1.5 times the weight error of plain rounding. A matrix that comes near that is damped more.
_CAUTIONS, _MOST_ERROR = (0.25, 2, 16, 1000), 1.4
_INPUT_STRIDE, _MOST_INPUT_ROWS = 16, 4096
_INPUT_SCALES = tuple(2 ** (step / 4) for step in range(-4, 5))
_LEAST_INPUT_GAIN = 0.02


@dataclass(eq=False)
class _Stack:
    """One matrix, or the same projection of all experts of a layer."""

    is_nvfp4: bool
    matrices: list[Tensor] = field(default_factory=list)
    """Views of the model's weights, as (outputs, inputs)."""
    hessians: Any = None
    shares_input: bool = False
    """Whether `hessians` is that of an earlier matrix, as for q, k and v."""
    input_quantizers: set[Any] = field(default_factory=set)
    inputs: list[Tensor] = field(default_factory=list)
    input_rows: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.matrices), *self.matrices[0].shape

    @property
    def grid(self) -> small_floats.Nvfp4Grid:
        return small_floats.Nvfp4Grid() if self.is_nvfp4 else small_floats.Fp8Grid()

    def get_hessians(self) -> Any:
        if self.hessians is None:
            device = self.matrices[0].device
            dtype = hessians.choose_fastest_dtype(device)
            self.hessians = hessians.make_hessians(self.shape, hessians.WIDEST_BLOCK, device, dtype)
        return self.hessians

    def round_plainly(self, values: Tensor, peak: float) -> Tensor:
        rounding = small_floats.round_to_nvfp4 if self.is_nvfp4 else small_floats.round_to_fp8
        return rounding(values.contiguous(), peak / self.grid.largest or 1)


class Compensator:
    """Collects the inputs of one part's quantized matrices while it is calibrated, and then rounds them."""

    def __init__(self, part: Any, *, searches_input_scales: bool) -> None:
        self.searches_input_scales = searches_input_scales
        self.stacks: dict[object, _Stack] = {}
        self.places: dict[Any, tuple[Any, _Stack, range]] = {}
        """By weight quantizer: its module, its stack, and its matrices' indexes there."""
        self._inputs: dict[Any, tuple[Any, Tensor]] = {}
        self._last: tuple[Tensor, _Stack] | None = None
        names = {module: name for name, module in part.named_modules()}
        for module in (module for module in names if hasattr(module, "iter_weights_for_calibration")):
            for weight, quantizer in module.iter_weights_for_calibration():
                if quantizer.is_enabled:
                    role = re.sub(r"(?<=\.)\d+(?=\.|$)", "", names[quantizer])
                    key = (role if "experts." in role else quantizer, weight.shape)
                    stack = self.stacks.setdefault(key, _Stack(is_nvfp4=bool(quantizer.block_sizes)))
                    first = len(stack.matrices)
                    stack.matrices += weight.data.unbind() if weight.dim() == 3 else [weight.data]
                    self.places[quantizer] = module, stack, range(first, len(stack.matrices))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Each of ModelOpt's modules passes a product's input through a quantizer, and then the weight."""
        with ExitStack() as hooks:
            for module in {module for module, _, _ in self.places.values()}:
                for name, child in module.named_children():
                    if name.endswith("input_quantizer"):
                        hooks.enter_context(child.register_forward_pre_hook(functools.partial(self._note, module)))
            for quantizer in self.places:
                hooks.enter_context(quantizer.register_forward_pre_hook(self._collect))
            yield
        self._inputs, self._last = {}, None

    def _note(self, module: Any, quantizer: Any, args: Any) -> None:
        self._inputs[module] = quantizer, args[0]

    def _collect(self, quantizer: Any, _args: Any) -> None:
        module, stack, indexes = self.places[quantizer]
        if module not in self._inputs:
            return
        input_quantizer, inputs = self._inputs.pop(module)
        if stack.hessians is None and self._last and self._last[0] is inputs:
            earlier = self._last[1]
            if len(stack.matrices) == len(earlier.matrices) == 1:
                stack.hessians, stack.shares_input = earlier.hessians, True
        self._last = inputs, stack
        with torch._C.DisableTorchFunction():
            for index, rows in zip(indexes, inputs.reshape(len(indexes), -1, inputs.shape[-1]), strict=True):
                if self.searches_input_scales and input_quantizer.is_enabled and len(rows):
                    stack.input_quantizers.add(input_quantizer)
                    stack.inputs.append(_sample_inputs(rows, stack.input_rows))
                    stack.input_rows += len(stack.inputs[-1])
                if not stack.shares_input:
                    stack.get_hessians().add(_bound_tokens(rows), index)

    def finish(self) -> None:
        """Round the weights in place, and set the quantizers' scales."""
        with torch._C.DisableTorchFunction():
            for stack in self.stacks.values():
                _round_stack(stack)
                if stack.inputs:
                    _search_input_scale(stack)
                stack.hessians, stack.inputs = None, []
            for quantizer, (_, stack, indexes) in self.places.items():
                peak = torch.stack([stack.matrices[index].abs().amax() for index in indexes]).amax()
                quantizer._amax.fill_(small_floats.fit_global_scale(peak, stack.grid.largest) * stack.grid.largest)
        self.stacks, self.places = {}, {}


def _bound_tokens(rows: Tensor) -> Tensor:
    """Scale down the largest tokens. Drop rows of zeros, which some models give to an idle expert, and overflows."""
    sizes = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32)
    if not (is_usable := (sizes > 0) & sizes.isfinite()).all():
        rows, sizes = rows[is_usable], sizes[is_usable]
    return rows * (_MOST_TOKEN_WEIGHT**0.5 * sizes.median() / sizes).clamp_(max=1)[:, None]


def _round_stack(stack: _Stack) -> None:
    cpu_rows = _CPU_ROWS_PER_THREAD * torch.get_num_threads()
    for experts, slabs in hessians.split_rounding(stack.shape, stack.matrices[0].device, cpu_rows):
        factorize = functools.cache(functools.partial(stack.get_hessians().factorize, experts))
        for slab in slabs:
            views = [stack.matrices[expert][slab] for expert in experts]
            rows = torch.stack(views).float()
            plain = stack.round_plainly(rows, float(rows.abs().amax()))
            limits = _MOST_ERROR * torch.linalg.matrix_norm(plain.sub_(rows))
            for caution in _CAUTIONS:
                rounded = gptq.round_rows(stack.grid, rows, factorize(caution)).decode().reshape(rows.shape)
                if (torch.linalg.matrix_norm(rounded - rows) <= limits).all():
                    break
            for view, values in zip(views, rounded, strict=True):
                view.copy_(values)


def _sample_inputs(rows: Tensor, count_so_far: int) -> Tensor:
    """Always keep the token with the peak, which a smaller scale would clip."""
    peak = rows[rows.abs().amax(1).argmax(), None]
    return torch.cat([peak, rows[1::_INPUT_STRIDE]]) if count_so_far < _MOST_INPUT_ROWS else peak.clone()


def _search_input_scale(stack: _Stack) -> None:
    """Try multiples of ModelOpt's input scale, and keep the one with the lowest mean relative error per token."""
    inputs = torch.cat(stack.inputs).float()
    peak = max(float(quantizer.amax) for quantizer in stack.input_quantizers)
    weights = gptq.reciprocal(inputs.square().sum(1))
    errors = {
        scale: float((stack.round_plainly(inputs, scale * peak) - inputs).square().sum(1) @ weights)
        for scale in _INPUT_SCALES
    }
    best = min(errors, key=errors.__getitem__)
    if errors[best] < (1 - _LEAST_INPUT_GAIN) * errors[1]:
        for quantizer in stack.input_quantizers:
            quantizer._amax.fill_(min(best * peak, torch.finfo(quantizer._amax.dtype).max))


@contextmanager
def keeping_block_scales() -> Iterator[None]:
    """Make ModelOpt's export find the block scales that the weights were rounded with."""
    with patch.object(NVFP4QTensor, "get_weights_scaling_factor", staticmethod(_find_block_scales)):
        yield


def _find_block_scales(weight: Tensor, block_size: int, weights_scaling_factor_2: Tensor, *_: Any) -> tuple[Any, Any]:
    """ModelOpt puts each block's peak at the level 6. A block of NVFP4 values is exact with it at 6, or else at 4."""
    grid, global_scale, found = small_floats.Nvfp4Grid(), weights_scaling_factor_2.to(weight.device), []
    slab = _SLAB_WEIGHTS // block_size if weight.device.type == "cpu" else 256 * _SLAB_WEIGHTS // block_size
    with torch._C.DisableTorchFunction():
        for blocks in weight.reshape(-1, block_size).split(slab):
            values = blocks.float() / global_scale
            peaks = values.abs().amax(1)
            wanted = values.div_((at_six := grid.stored(peaks, 6))[:, None])
            grid.to_nearest_level(levels := wanted.clone())
            found.append(torch.where(levels.sub_(wanted).abs_().amax(1) < 0.05, at_six, grid.stored(peaks, 4)))
    return torch.cat(found).view(*weight.shape[:-1], -1).to(torch.float8_e4m3fn), weights_scaling_factor_2
