"""Makes a transformers model of the source compute as vLLM does with an NVFP4 or FP8 export, or with its control.

The request lists the source's matrices. transformers renames, stacks, transposes and concatenates them, so they are
found among its parameters by their values.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from quantship.formats.tuning.scripts import small_floats
from quantship.formats.tuning.scripts.small_floats import E4M3_MAX, NVFP4_MAX, Tensor
from quantship.formats.tuning.scripts.stored_matrices import Stored, read
from quantship.source.scripts.layered_model import LayeredModel
from quantship.source.scripts.source_model import NotEmulableError

_ROWS_COMPARED = 8


@dataclass(eq=False)
class Matrix:
    name: str
    source: Stored
    group: str
    """Matrices of one group are fused by vLLM, and share a weight scale."""
    codes: Stored | None = None
    """None if the export leaves the matrix unquantized."""
    block_scales: Stored | None = None
    """None for FP8."""
    weight_scale: float = 1
    input_group: str = ""
    input_scale: float | None = None
    kv_scales: list[float] | None = None
    """For a key projection: the scales of its attention's keys and values."""


class Place(NamedTuple):
    """Where a parameter holds a matrix."""

    weight: Any
    row: int
    """The matrix's first row, counted through all experts of a stack."""
    is_transposed: bool
    """Whether the parameter has the shape (experts, in_features, out_features), as in Llama 4."""

    def get_rows(self) -> Tensor:
        """Return a view of the rows from `row` to the end of their expert, or of a plain matrix."""
        data = self.weight.data.mT if self.is_transposed else self.weight.data
        expert, row = divmod(self.row, data.shape[-2])
        return (data[expert] if data.dim() == 3 else data)[row:]


class QuantizedModel:
    """Replaces each layer's weights as it is loaded. A pass over the source, if there is one first, finds them."""

    def __init__(self, layered: LayeredModel, matrices: list[Matrix]) -> None:
        self.layered, self._matrices = layered, matrices
        self.is_control = False
        self.inputs: dict[int, Matrix] = {}
        self.keys: dict[int, Matrix] = {}
        """Both are by the id of the parameter that holds the matrix."""
        self._places: dict[Matrix, Place] = {}
        self._held: dict[int, list[Matrix]] = {}
        self._by_first_row: defaultdict[int, list[Matrix]] = defaultdict(list)
        for matrix in matrices:
            self._by_first_row[_fingerprint(read(matrix.source, 0, 1)[0])].append(matrix)
        _untie_output(layered.model, matrices)
        self._held[id(layered.model.get_input_embeddings().weight)] = []
        layered.edit_weights(self._locate)

    def load_export(self) -> None:
        self._require_places()
        self.is_control = False
        self.layered.edit_weights(partial(self._replace_weights, _decode_export))

    def load_control(self) -> None:
        """Round the source plainly. Each activation scale then comes from the peak of the input that it rounds."""
        self._require_places()
        self.is_control = True
        self.layered.edit_weights(partial(self._replace_weights, _round_source))

    def _locate(self, weights: list[Any]) -> None:
        """Find matrices as consecutive rows of these parameters. Equal ones are taken in the order of the layers."""
        for weight in (weight for weight in weights if weight.dim() in (2, 3) and id(weight) not in self._held):
            found = dict(_match_rows(weight, self._by_first_row, is_transposed=False))
            if not found and weight.dim() == 3:
                found = dict(_match_rows(weight, self._by_first_row, is_transposed=True))
            self._places |= found
            self._held[id(weight)] = list(found)
            self.inputs |= {id(weight): matrix for matrix in found if matrix.input_scale}
            self.keys |= {id(weight): matrix for matrix in found if matrix.kv_scales}

    def _require_places(self) -> None:
        for matrix in (matrix for matrix in self._matrices if matrix.codes or matrix.kv_scales):
            unseen = (each for each in self.layered.layers if self._held.keys().isdisjoint(map(id, each.parameters())))
            while matrix not in self._places:
                if (layer := next(unseen, None)) is None:
                    raise NotEmulableError(f"transformers rearranges the weights of {matrix.name}")
                self.layered.load(layer)

    def _replace_weights(self, compute: Callable[[list[Matrix], Any], Iterator[Tensor]], weights: list[Any]) -> None:
        groups: defaultdict[str, list[Matrix]] = defaultdict(list)
        for matrix in (matrix for weight in weights for matrix in self._held.get(id(weight), ()) if matrix.codes):
            groups[matrix.group].append(matrix)
        for group in groups.values():
            for matrix, values in zip(group, compute(group, self.layered.device), strict=True):
                self._places[matrix].get_rows()[: len(values)] = values


class RoundedPass(TorchFunctionMode):  # type: ignore[misc]
    """A context manager for one chunk's forward pass, which rounds layer inputs and the KV cache."""

    def __init__(self, quantized: QuantizedModel) -> None:
        super().__init__()
        self.inputs, self.keys, self._is_control = quantized.inputs, quantized.keys, quantized.is_control
        self.input_peaks: dict[str, float] = {}
        """By input group: the largest input, as a multiple of the largest value that its scale can represent."""
        self.rounded_caches: set[str] = set()
        self._key_projection: Matrix | None = None

    def require_rounded_inputs(self) -> None:
        """Fail if the pass multiplied by a quantized matrix in a way that this class does not intercept."""
        if missed := [matrix.name for matrix in self.inputs.values() if matrix.input_group not in self.input_peaks]:
            raise NotEmulableError(f"transformers does not run {missed[0]} as a linear layer")

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.nn.functional.linear, torch.bmm) and len(args) > 1:
            # One expert's weight is a view of the layer's stacked experts.
            weight = id(args[1] if args[1]._base is None else args[1]._base)
            self._key_projection = self.keys.get(weight, self._key_projection)
            if weight in self.inputs and args[0].numel():
                args = (self._round_input(args[0], self.inputs[weight]), *args[1:])
        elif function is torch.nn.functional.scaled_dot_product_attention and self._key_projection and len(args) > 2:
            args = (args[0], *self._round_cache(args[1:3], self._key_projection), *args[3:])
            self._key_projection = None
        return function(*args, **(kwargs or {}))

    def _round_input(self, values: Tensor, matrix: Matrix) -> Tensor:
        assert matrix.input_scale
        needed = _find_peak(values) / (NVFP4_MAX if matrix.block_scales else E4M3_MAX)
        scale = (needed or 1) if self._is_control else matrix.input_scale
        self.input_peaks[matrix.input_group] = max(needed / scale, self.input_peaks.get(matrix.input_group, 0))
        rounding = small_floats.round_to_nvfp4 if matrix.block_scales else small_floats.round_to_fp8
        return rounding(values.float(), scale).to(values.dtype)

    def _round_cache(self, keys_and_values: tuple[Tensor, ...], matrix: Matrix) -> Iterator[Tensor]:
        self.rounded_caches.add(matrix.name)
        for values, declared in zip(keys_and_values, matrix.kv_scales or (), strict=True):
            scale = _scale_to(values, E4M3_MAX) if self._is_control else declared
            yield small_floats.round_to_fp8(values.float(), scale).to(values.dtype)


def _decode_export(group: list[Matrix], device: Any) -> Iterator[Tensor]:
    shared = max(matrix.weight_scale for matrix in group)
    for matrix in group:
        assert matrix.codes
        codes = read(matrix.codes).to(device)
        if matrix.block_scales:
            yield small_floats.decode_nvfp4(codes, read(matrix.block_scales).to(device), shared)
        else:
            yield _share_fp8_scale(codes.float() * matrix.weight_scale, matrix.weight_scale, shared)


def _round_source(group: list[Matrix], device: Any) -> Iterator[Tensor]:
    sources = [read(matrix.source).to(device).float() for matrix in group]
    scales = [_scale_to(values, NVFP4_MAX if group[0].block_scales else E4M3_MAX) for values in sources]
    for matrix, values, scale in zip(group, sources, scales, strict=True):
        if matrix.block_scales:
            yield small_floats.round_to_nvfp4(values, max(scales))
        else:
            yield _share_fp8_scale(small_floats.round_to_fp8(values, scale), scale, max(scales))


def _share_fp8_scale(values: Tensor, own: float, shared: float) -> Tensor:
    """vLLM rounds the parts of a fused FP8 matrix a second time, to the largest of their scales."""
    return values if own == shared else small_floats.round_to_fp8(values, shared)


def _scale_to(values: Tensor, largest: float) -> float:
    return _find_peak(values) / largest or 1


def _find_peak(values: Tensor) -> float:
    return max(float(values.amax()), -float(values.amin()))


def _untie_output(model: Any, matrices: list[Matrix]) -> None:
    """Give a quantized output layer its own weight, so that replacing it leaves the embedding alone."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings().weight
    is_quantized = any(matrix.codes and tuple(matrix.source["shape"]) == embedding.shape for matrix in matrices)
    if is_quantized and head is not None and head.weight is embedding:
        head.weight = torch.nn.Parameter(embedding.data.clone())


def _match_rows(
    weight: Any, by_first_row: defaultdict[int, list[Matrix]], *, is_transposed: bool
) -> Iterator[tuple[Matrix, Place]]:
    """Take the matrices that fill a parameter, from its first row on, out of `by_first_row`."""
    at, width = 0, weight.shape[-2 if is_transposed else -1]
    while at * width < weight.numel():
        place = Place(weight, at, is_transposed)
        rows = place.get_rows()
        candidates = by_first_row[_fingerprint(rows[0])]
        if not (found := next((each for each in candidates if _starts_with(rows, each.source)), None)):
            return
        candidates.remove(found)
        yield found, place
        at += found.source["shape"][0]


def _starts_with(rows: Tensor, stored: Stored) -> bool:
    count = stored["shape"][0]
    sample = np.linspace(0, count - 1, _ROWS_COMPARED, dtype=int).tolist()
    return count <= len(rows) and all(_fingerprint(rows[at]) == _fingerprint(read(stored, at, 1)[0]) for at in sample)


def _fingerprint(row: Tensor) -> int:
    return hash(row.bfloat16().cpu().view(torch.int16).numpy().tobytes())
