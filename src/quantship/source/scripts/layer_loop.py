"""Runs text through a model one decoder layer at a time, so that each layer is loaded once for all of the text.

The model's own forward pass supplies each layer's arguments. It is replayed for every layer, with the earlier layers
replaced by the stored output of the last one, and is stopped at the layer whose turn it is.
"""

import functools
import inspect
from collections import UserDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def move(value: Any, device: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


@dataclass
class Call:
    """One batch's call of a module. Its tensors wait in main memory."""

    module: Any
    args: Any
    kwargs: dict[str, Any]
    shared: Collection[str] = ()
    """The arguments that the module may write to, which are passed as they are."""
    output: Any = None
    """The output of the first run, which the next layer reads."""

    def run(self) -> None:
        device = next(self.module.parameters(), torch.empty(0)).device
        # Some layers add to their input in place, and a method may run a call twice.
        args = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), self.args)
        kwargs = {name: value if name in self.shared else move(value, device) for name, value in self.kwargs.items()}
        output = self.module(*args, **kwargs)
        if self.output is None:
            self.output = move(output, "cpu")


@dataclass
class _Batch:
    tokens: Any
    last_output: Any = None
    shared: dict[str, Any] = field(default_factory=dict)
    """Arguments through which layers pass values to later ones, such as Gemma 4's shared keys and values."""


class _StopForwardError(Exception):
    pass


class LayerLoop:
    """Yields each layer in the order of the forward pass, with its calls. The caller must run every call."""

    def __init__(self, model: Any, layers: list[Any], batches: list[list[list[int]]]) -> None:
        self.model, self.layers, self.device = model, layers, model.get_input_embeddings().weight.device
        self.batches = [_Batch(torch.tensor(batch)) for batch in batches]
        # Some vision models take use_cache only among their **kwargs. A cache would carry state into a call's next run.
        self.options: dict[str, Any] = {"use_cache": False}
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            self.options["logits_to_keep"] = 1
        self.finished: list[Any] = []
        self.batch = self.batches[0]
        self.last_output: Any = None
        self.position = 0
        self.calls: list[Call] = []

    def __iter__(self) -> Iterator[tuple[Any, list[Call]]]:
        while calls := self._replay():
            layer = calls[0].module
            if layer in self.finished:
                raise NotImplementedError("it runs a decoder layer more than once")
            for batch in self.batches:
                batch.last_output = None  # the calls have their own copy
            yield layer, calls
            for batch, call in zip(self.batches, calls, strict=True):
                batch.last_output = call.output
            calls.clear()
            self.finished.append(layer)

    def record_calls(self, modules: list[Any]) -> dict[Any, list[Call]]:
        """After the last layer, record the calls of modules that lie outside the layers."""
        calls: dict[Any, list[Call]] = {module: [] for module in modules}

        def record(module: Any, args: Any, kwargs: Any) -> None:
            calls[module].append(Call(module, *move((args, kwargs), "cpu")))

        hooks = [module.register_forward_pre_hook(record, with_kwargs=True) for module in modules]
        if hooks:
            self._replay(to_the_end=True)
        for hook in hooks:
            hook.remove()
        return calls

    def _replay(self, to_the_end: bool = False) -> list[Call]:
        self.calls = []
        with self._standing_in():
            for batch in self.batches:
                self.batch, self.position, self.last_output = batch, 0, move(batch.last_output, self.device)
                with suppress(_StopForwardError):
                    self.model(input_ids=batch.tokens.to(self.device), **self.options)
                if not (self.calls or to_the_end):
                    break
        return self.calls

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        # Written into __dict__, because ModelOpt's modules intercept attribute access.
        for layer in self.layers:
            vars(layer)["forward"] = functools.partial(self._stand_in, layer)
        try:
            yield
        finally:
            for layer in self.layers:
                del vars(layer)["forward"]

    def _stand_in(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.position += 1
        if self.position <= len(self.finished):
            return self.last_output
        for name, value in kwargs.items():
            is_shared = isinstance(value, UserDict) or (isinstance(value, dict) and not value)
            kwargs[name] = self.batch.shared.setdefault(name, value) if is_shared else move(value, "cpu")
        self.calls.append(Call(layer, move(args, "cpu"), kwargs, self.batch.shared))
        raise _StopForwardError
