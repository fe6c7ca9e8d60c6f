"""Loads a checkpoint in transformers without the matrices of its layers, and reads those for one layer on demand.

transformers' own loader does the reading, so tensors are renamed, stacked and split as they are for a whole model.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import safetensors
import torch
import transformers

from quantship.source.scripts import source_model
from quantship.source.scripts.allocator import allocating_weights

Tensor = Any


class CheckpointReader:
    """Call `from_pretrained` inside `leaving_out_layers`, which leaves the layers' matrices on the meta device."""

    def __init__(self) -> None:
        self._empty: dict[str, Tensor] = {}
        """The matrices that were left out, as meta tensors, by their names in the model."""
        self._names: dict[Any, list[str]] = {}
        self._stored: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        """By a matrix's name: the checkpoint's tensors that it is made from."""
        self._model: Any = None
        self._config: Any = None

    @contextmanager
    def leaving_out_layers(self) -> Iterator[None]:
        load = transformers.PreTrainedModel._load_pretrained_model

        def load_the_rest(model: Any, _: None, files: list[str], config: Any) -> Any:
            self._model, self._config = model, config
            self._choose_matrices()
            report, index = load(model, self._set_aside(_open_tensors(files)), None, config)
            report.missing_keys -= self._empty.keys()  # `_fill` reports these
            for name in self._empty:
                model.get_parameter(name)._is_hf_initialized = True
            return report, index

        with patch.object(transformers.PreTrainedModel, "_load_pretrained_model", staticmethod(load_the_rest)):
            yield

    def load(self, layer: Any, device: Any) -> None:
        """Give the layer new matrices in the model's own type, and move all of it to the device."""
        with allocating_weights():
            self._fill({name: self._empty[name] for name in self._names[layer]})
        layer.to(device)

    def unload(self, layer: Any) -> None:
        for name in self._names[layer]:
            self._put(name, torch.nn.Parameter(self._empty[name], requires_grad=False))

    def detach_matrices(self) -> dict[Any, list[Any]]:
        """Replace the matrices by empty parameters that can take the values from `read`, and list them by layer."""
        for name in self._empty:
            self._put(name, torch.nn.Parameter(torch.empty(0), requires_grad=False))
        return {layer: list(map(self._model.get_parameter, names)) for layer, names in self._names.items()}

    def count_weights(self, layer: Any) -> int:
        return sum(self._empty[name].numel() for name in self._names[layer])

    def read(self, layer: Any) -> list[Tensor]:
        """Return the layer's matrices, on the CPU and in their stored types, and leave the model as it is."""
        weights = {name: self._model.get_parameter(name) for name in self._names[layer]}
        try:
            self._fill({name: self._empty[name].to(self._find_stored_type(name)) for name in weights})
            return [self._model.get_parameter(name).data for name in weights]
        finally:
            for name, weight in weights.items():
                self._put(name, weight)

    def _find_stored_type(self, name: str) -> Any:
        types = {tensor.get_dtype() for tensor in self._stored[name].values()}
        return source_model.FLOATS.get(types.pop(), torch.float32) if len(types) == 1 else torch.float32

    def _fill(self, empty: dict[str, Tensor]) -> None:
        """Load these matrices into the model. The loader casts each to the type of the tensor that it replaces."""
        from transformers.core_model_loading import convert_and_load_state_dict_in_model

        for name, tensor in empty.items():
            self._put(name, torch.nn.Parameter(tensor))
        stored = {key: tensor for name in empty for key, tensor in self._stored[name].items()}
        # Its threads would read all of a layer's tensors before it stacks the first of them.
        with patch.dict("os.environ", HF_DEACTIVATE_ASYNC_LOAD="1"):
            report, _ = convert_and_load_state_dict_in_model(self._model, stored, self._config)
        for name, error in report.conversion_errors.items():
            raise ValueError(f"the tensors of {name} cannot be converted: {error}")
        for name, actual, expected in report.mismatched_keys:
            raise ValueError(f"{name} has the shape {list(actual)}, but the config gives {list(expected)}")
        source_model.require_all_weights({"missing_keys": report.missing_keys & empty.keys()})

    def _choose_matrices(self) -> None:
        """Leave vectors and buffers, which are small, and weights that are tied across layers, in memory."""
        model, tied = self._model, self._model.all_tied_weights_keys
        prefixes, shared = {module: name for name, module in model.named_modules()}, {*tied, *tied.values()}
        for layer in source_model.layers_of(model):
            matrices = {
                name: weight.data
                for name, weight in layer.named_parameters(prefixes[layer])
                if weight.dim() > 1 and weight.is_floating_point() and name not in shared
            }
            self._names[layer] = list(matrices)
            self._empty |= matrices

    def _set_aside(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Keep the tensors of the layers' matrices for later, and return the others."""
        from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

        mapping, rest = self._config.weight_mapping or [], dict[str, Any]()
        renamings, converters = (
            [each for each in mapping if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)
        )
        names, prefix = self._model.state_dict(), self._model.base_model_prefix
        for key in sorted(tensors, key=dot_natural_key):
            name = rename_source_key(key, renamings, converters, prefix, names)[0]
            if name not in names and key in names:
                name = rename_source_key(key, [], [], prefix, names)[0]
            (self._stored[name] if name in self._empty else rest)[key] = tensors[key]
        return rest

    def _put(self, name: str, weight: Any) -> None:
        module, _, attribute = name.rpartition(".")
        setattr(self._model.get_submodule(module), attribute, weight)


def _open_tensors(paths: list[str]) -> dict[str, Any]:
    """Open the files without mapping them, since a private mapping counts as memory in some limits."""
    files = [safetensors.safe_open(path, "pt", backend="pread") for path in paths]
    return {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118


class MemoryReader:
    """Takes the layers' matrices out of a model that is loaded whole."""

    def __init__(self, model: Any) -> None:
        self._weights = {
            layer: [weight for weight in layer.parameters() if weight.dim() > 1 and weight.is_floating_point()]
            for layer in source_model.layers_of(model)
        }
        self._values = {weight: weight.data for weights in self._weights.values() for weight in weights}

    def detach_matrices(self) -> dict[Any, list[Any]]:
        for weight in self._values:
            weight.data = torch.empty(0)
        return self._weights

    def count_weights(self, layer: Any) -> int:
        return sum(self._values[weight].numel() for weight in self._weights[layer])

    def read(self, layer: Any) -> list[Tensor]:
        return [self._values[weight].clone() for weight in self._weights[layer]]  # the caller may change them
