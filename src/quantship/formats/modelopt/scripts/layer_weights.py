"""Loads a model for calibration without the matrices of its decoder layers, and fills those in on demand."""

import json
import sys
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from modelopt.torch.utils.plugins.model_load_utils import load_pretrained

from quantship.formats.tensor_names import is_tower
from quantship.source.scripts import source_model
from quantship.source.scripts.layer_reader import CheckpointReader

Request = dict[str, Any]
# Packing makes float32 copies of a matrix, and the activations of a batch need room too.
_LAYER_COPIES_ON_GPU = 3
_ROUNDING_BYTES = 3 << 30  # Hessians, their factors, and a slab's candidates


def refuse(cause: str, next_step: str) -> NoReturn:
    Path("refusal.json").write_text(json.dumps([cause, next_step]))
    sys.exit(cause)


def load_model(checkpoint: Path, allow_code: bool) -> Any:
    try:
        model_class, options = source_model.choose_class(checkpoint, allow_code)
    except source_model.UnknownArchitectureError:
        model_type = json.loads((checkpoint / "config.json").read_bytes()).get("model_type")
        refuse(
            f"transformers {transformers.__version__} does not know the model type {model_type}.",
            "Set source.allow_code if the model has custom code, or put a newer transformers in modelopt.packages.",
        )
    # ModelOpt's loader also records the tensors that the model has no parameter for, which the export carries over.
    return load_pretrained(str(checkpoint), model_class, dtype="auto", **options).eval()


def list_gpu_room(memory_bytes: int) -> list[int]:
    return [source_model.count_free_gpu_bytes(memory_bytes, index) for index in range(torch.cuda.device_count())]


class LayerWeights:
    """A model whose decoder layers' matrices are on the meta device until they are loaded.

    All else is loaded, on `device`: the GPU with the most room if that holds a layer, and otherwise the CPU.
    """

    def __init__(self, checkpoint: Path, request: Request) -> None:
        transformers.utils.logging.disable_progress_bar()
        self._reader: CheckpointReader | None = CheckpointReader()
        try:
            with self._reader.leaving_out_layers():
                model = load_model(checkpoint, request["allow_code"])
        except (AttributeError, ImportError, TypeError) as error:
            # modelopt.packages may pin a transformers that has another loader.
            print(f"The model is loaded whole, since reading it by layer failed: {error!r}")
            self._reader, model = None, load_model(checkpoint, request["allow_code"])
        self.model, self.layers = model, _find_decoder_layers(model)
        # Vision towers and MTP heads are small beside the decoder.
        for layer in set(source_model.layers_of(model)) - set(self.layers):
            self.load(layer, "cpu")
        self.device = self._choose_device(request["memory"])
        inside = {module for layer in self.layers for module in layer.modules()}
        for module in set(model.modules()) - inside:
            module._apply(lambda tensor: tensor.to(self.device), recurse=False)
        # ModelOpt splits each of Step's stacks into linear layers, and refuses a stack that is on the meta device.
        for stack in (module for module in filter(_is_indexed_stack, inside) if module.weight.is_meta):
            stack.weight = torch.nn.Parameter(torch.zeros((), dtype=stack.weight.dtype).expand(stack.weight.shape))

    def count_bytes(self, module: Any) -> int:
        return sum(weight.nbytes for weight in module.parameters())

    def load(self, layer: Any, device: Any = None) -> None:
        if self._reader:
            self._reader.load(layer, "cpu")
        for stack in (module for module in filter(_is_indexed_stack, layer.modules()) if hasattr(module, "experts")):
            for expert, matrix in zip(stack.experts, stack.weight.data, strict=True):
                expert.weight.data = matrix
            del stack.weight
        layer.to(device or self.device)

    def unload(self, layer: Any) -> None:
        if self._reader:
            self._reader.unload(layer)
        else:
            layer.to("cpu")

    def _choose_device(self, memory_bytes: int) -> Any:
        sizes, rooms = list(map(self.count_bytes, self.layers)), list_gpu_room(memory_bytes)
        needed = self.count_bytes(self.model) - sum(sizes) + _LAYER_COPIES_ON_GPU * max(sizes) + _ROUNDING_BYTES
        if max(rooms, default=0) < needed:
            return torch.device("cpu")
        # Triton launches its kernels on the current device.
        torch.cuda.set_device(index := rooms.index(max(rooms)))
        return torch.device("cuda", index)


def _is_indexed_stack(module: Any) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.dim() == 3 and hasattr(module, "num_experts")


def _find_decoder_layers(model: Any) -> list[Any]:
    """Return the members of the language model's largest ModuleList."""
    stacks = [
        module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and not is_tower(name, {})
    ]
    if not stacks:
        refuse("The model has no list of decoder layers to quantize in turn.", "Choose a GGUF variant.")
    largest = max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))
    return list(dict.fromkeys(source_model.layers_of(largest)))
