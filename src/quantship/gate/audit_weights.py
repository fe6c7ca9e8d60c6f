"""The audit's rules for the weights: each of the source's is there, and as near to it as its format allows."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from quantship.gate.audit_rules import Fault, has_weight_scales
from quantship.progress import Activity
from quantship.source.checkpoint import Checkpoint
from quantship.target.machine import this_machine
from quantship.variant.modelopt.contents import Headers, is_quantized, shape_of
from quantship.variant.modelopt.formats import Floats, decode_nvfp4, nearest_fp8, nearest_nvfp4
from quantship.variant.modelopt.names import is_embedding, is_output, is_tower
from quantship.variant.modelopt.originals import read_originals
from quantship.variant.modelopt.tensors import Tensor

_SLAB_WEIGHTS = 1 << 18
_MOST_THREADS = 8
# Errors as multiples of plain rounding's. Methods that weigh by activations give up some nearness on purpose.
_TENSOR_SLACK, _ROW_SLACK = 1.5, 3
# Errors relative to the weights' own size. Plain rounding is done with the export's global scale, so the ceilings are
# what catches a global scale that is far off. Sound tensors show about 0.095 and 0.027.
_CEILINGS = {"U8": 0.25, "F8_E4M3": 0.1}
_ROW_FLOOR = 0.5
_BF16_ROUNDING = 2.0**-8
_RECOMPUTED = (".inv_freq", ".position_ids", ".masked_bias")


def weight_faults(headers: Headers, checkpoint: Checkpoint, activity: Activity) -> Iterator[Fault]:
    ours = headers.weights
    theirs = read_originals(checkpoint, ours)
    for name in sorted(theirs.keys() - ours.keys()):
        if not (name.endswith(_RECOMPUTED) or _is_tied_output(headers, name, theirs)):
            check = "mtp_and_vision" if is_tower(name, headers.text_config) else "tensors"
            yield Fault(check, "Tensors of the source that are missing", name)
    for name in sorted(ours.keys() - theirs.keys()):
        yield Fault("tensors", "Tensors that the source does not have", name)
    names = sorted(ours.keys() & theirs.keys())
    activity.total = len(names)
    with ThreadPoolExecutor(min(this_machine().cores, _MOST_THREADS)) as pool:
        try:
            for fault in pool.map(lambda name: _compare(headers, name, theirs[name]), names):
                activity.advance(1)
                if fault:
                    yield fault
        finally:
            pool.shutdown(cancel_futures=True)


def _is_tied_output(headers: Headers, name: str, source: Mapping[str, Tensor]) -> bool:
    """Where the config is silent, the default differs from one architecture to the next: the bytes decide."""
    if not is_output(name) or not headers.text_config.get("tie_word_embeddings", True):
        return False
    return any(is_embedding(other) and source[name].equals(source[other]) for other in source.keys() - {name})


def _compare(headers: Headers, name: str, source: Tensor) -> Fault | None:
    tensor, module = headers.tensors[name], name.removesuffix(".weight")
    if shape_of(name, tensor) != source.shape:
        return Fault("tensors", "Tensors whose shape is not the source's", name)
    with np.errstate(all="ignore"):
        if not is_quantized(name, tensor) or len(source.shape) != 2:
            is_kept = tensor.equals(source)
            return None if is_kept else Fault("weights", "Unquantized tensors that differ from the source's", name)
        # Unusable scales are a fault of their own.
        return _judge_quantized(headers, module, source) if has_weight_scales(headers, module) else None


def _judge_quantized(headers: Headers, module: str, source: Tensor) -> Fault | None:
    rows, width = source.shape
    step = max(1, _SLAB_WEIGHTS // width)
    slabs = [_row_squares(headers, module, source, start, start + step) for start in range(0, rows, step)]
    size, error, plain = np.sqrt(np.concatenate(slabs, axis=1, dtype=np.float64))
    total_size, total_error, total_plain = (float(np.linalg.norm(norms)) for norms in (size, error, plain))
    ceiling = _CEILINGS[headers.tensors[f"{module}.weight"].dtype]
    limit = min(_TENSOR_SLACK * total_plain + _BF16_ROUNDING * total_size, ceiling * total_size)
    if not math.isfinite(total_error):
        return Fault("weights", "Layers with weights that are not finite", module)
    if total_error > limit:
        figures = f"error {total_error / total_size:.1%}, limit {limit / total_size:.1%}" if total_size else "not zero"
        return Fault("weights", "Layers further from the source than their format explains", f"{module} ({figures})")
    # A few lost rows vanish in the mean of a large tensor.
    if lost := np.count_nonzero(error > np.maximum(_ROW_SLACK * plain, _ROW_FLOOR * size)):
        return Fault("weights", "Layers with rows that are not the source's", f"{module} ({lost:,} of {rows:,})")
    return None


def _row_squares(headers: Headers, module: str, source: Tensor, start: int, stop: int) -> Floats:
    """For each row: the squared size of the weights, of the export's error, and of plain rounding's."""
    weight, scale = (headers.tensors[f"{module}.{name}"] for name in ("weight", "weight_scale"))
    original, weight = source.rows(start, stop).values(), weight.rows(start, stop)
    if weight.dtype == "U8":
        factor = headers.tensors[f"{module}.weight_scale_2"].values().item()
        decoded = decode_nvfp4(weight.stored(), scale.rows(start, stop).values(), factor)
        nearest = nearest_nvfp4(original, factor)
    else:
        factor = scale.values().item()
        decoded, nearest = weight.values() * np.float32(factor), nearest_fp8(original, factor)
    return np.stack([np.einsum("ij,ij->i", rows, rows) for rows in (original, decoded - original, nearest - original)])
