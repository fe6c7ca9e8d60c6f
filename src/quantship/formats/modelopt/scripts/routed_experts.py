"""Counts the tokens that reach each routed expert, and runs tokens through the experts that the router left out."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# An expert with fewer tokens than this has not shown the size of its activations.
ENOUGH_TOKENS = 16
_SAMPLE_ROWS = 4096
_DENSE_ROWS = 128
# A sample's peak understates the peak over all text. NVFP4 and FP8 have range to spare.
_HEADROOM = 2


def find_experts(layer: Any) -> dict[str, "RoutedExperts"]:
    found = {name: module for name, module in layer.named_modules() if name.rpartition(".")[2] == "experts"}
    return {
        name: RoutedExperts(module)
        for name, module in found.items()
        if isinstance(module, torch.nn.ModuleList) or hasattr(module, "num_experts")
    }


class RoutedExperts:
    """One layer's routed experts, in any of three forms.

    A list has one module for each expert. A fused module takes the tokens, their experts' indexes and their weights.
    Llama 4's takes each expert's inputs in turn, with zeros for the tokens that go elsewhere.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        self.is_list = isinstance(module, torch.nn.ModuleList)
        self.tokens = torch.zeros(len(module) if self.is_list else module.num_experts, dtype=torch.long)
        self.samples: list[Any] = []
        self.arguments: tuple[Any, dict[str, Any]] = ((), {})
        self.generator = torch.Generator().manual_seed(0)

    @property
    def input_quantizers(self) -> list[Any]:
        parts = self.module.named_modules()
        return [part for name, part in parts if name.endswith("input_quantizer") and part.is_enabled]

    def list_below(self, tokens: int) -> list[int]:
        return list((self.tokens < tokens).nonzero().flatten().tolist())

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count the tokens of each expert, and keep a sample of them for `force` while the block lasts."""
        with ExitStack() as hooks:
            hooks.callback(self._forget_sample)
            if self.is_list:
                for index, expert in enumerate(self.module):
                    hooks.enter_context(expert.register_forward_pre_hook(functools.partial(self._count_one, index)))
            else:
                hooks.enter_context(self.module.register_forward_pre_hook(self._count_all, with_kwargs=True))
            yield

    def force(self, indexes: list[int]) -> None:
        """Run a sample of the layer's tokens through these experts, so that the input scales cover them too.

        ModelOpt and vLLM both use one input scale for all experts of a layer. The other experts' scale suits an
        unreached expert's first projection, but its second one reads activations that its own weights make.
        """
        if not (indexes and self.samples):
            return
        rows, counted, (args, kwargs) = self._draw_sample(), self.tokens.clone(), self.arguments
        with ExitStack() as hooks:
            for quantizer in self.input_quantizers:
                hooks.enter_context(quantizer.register_forward_pre_hook(_collect_with_headroom))
            if self.is_list:
                for index in indexes:
                    self.module[index](rows)
            elif _find_indexes(args, kwargs) is None:
                for part in rows.split(_DENSE_ROWS):
                    inputs = part.new_zeros(len(self.tokens), *part.shape)
                    inputs[indexes] = part
                    self.module(inputs.flatten(0, 1))
            else:
                for index in indexes:
                    self._run_fused(rows, index, args, kwargs)
        self.tokens = counted

    def _forget_sample(self) -> None:
        self.samples, self.arguments = [], ((), {})

    def _run_fused(self, rows: Any, index: int, args: Any, kwargs: dict[str, Any]) -> None:
        tokens = _list_tensors(args, kwargs)[0]

        def replace(value: Any) -> Any:
            if not torch.is_tensor(value):
                return value
            if value is tokens:
                return rows
            return value.new_full((len(rows), 1), 1 if value.is_floating_point() else index)

        self.module(*map(replace, args), **{name: replace(value) for name, value in kwargs.items()})

    def _count_one(self, index: int, _module: Any, args: Any) -> None:
        # Some models call an idle expert with zeros.
        rows = _drop_zero_rows(args[0])
        self.tokens[index] += len(rows)
        self._keep(rows)

    def _count_all(self, _module: Any, args: Any, kwargs: Any) -> None:
        self.arguments, count = (args, kwargs), len(self.tokens)
        inputs, indexes = _list_tensors(args, kwargs)[0], _find_indexes(args, kwargs)
        if indexes is None:
            self.tokens += inputs.reshape(count, -1, inputs.shape[-1]).any(2).sum(1).cpu()
        else:
            # Higher indexes stand for no expert.
            self.tokens += indexes.flatten().bincount(minlength=count)[:count].cpu()
        self._keep(_drop_zero_rows(inputs))

    def _keep(self, rows: Any) -> None:
        """Keep a uniform sample of the inputs: the rows with the highest random keys."""
        self.samples.append((rows, torch.rand(len(rows), generator=self.generator)))
        if sum(len(keys) for _, keys in self.samples) > 2 * _SAMPLE_ROWS:
            self._draw_sample()

    def _draw_sample(self) -> Any:
        rows, keys = map(torch.cat, zip(*self.samples, strict=True))
        keys, kept = keys.topk(min(_SAMPLE_ROWS, len(keys)))
        self.samples = [(rows[kept.to(rows.device)], keys)]
        return self.samples[0][0]


def _collect_with_headroom(quantizer: Any, args: Any) -> None:
    quantizer.collect(args[0] * _HEADROOM)


def _list_tensors(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return list(filter(torch.is_tensor, (*args, *kwargs.values())))


def _find_indexes(args: Any, kwargs: dict[str, Any]) -> Any:
    return next((value for value in _list_tensors(args, kwargs) if not value.is_floating_point()), None)


def _drop_zero_rows(inputs: Any) -> Any:
    rows = inputs.reshape(-1, inputs.shape[-1])
    return rows[rows.any(1)]
