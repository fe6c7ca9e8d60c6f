"""Judges what the scan measured by what no sound model has, which takes no reference."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum

from quantship.gate.report import Finding, NotRun
from quantship.gate.static.layout import SCALE_SUFFIXES
from quantship.gate.static.scan import Scan, Scans
from quantship.gate.static.wording import CONVERT_AGAIN, grouped
from quantship.variant.gguf.artifact import EMBEDDING, OUTPUT, Gguf, layer_and_role
from quantship.variant.gguf.header import Tensor

CHECK = "weights"
_OUTLIER_FACTOR, _LEAST_OUTLIER, _LARGEST_NORM = 1000, 100, 30_000
_SIBLING_FACTOR, _LEAST_SIBLINGS = 100, 4
_LEAST_ZERO_ROWS, _LEAST_ZERO_TOKENS, _LEAST_STRETCH = 4, 16, 1024
_CHANCE = 1e-6
_WRITES_THE_RESIDUAL = ("attn_output.weight", "ffn_down.weight")


class Oddity(Enum):
    NOT_FINITE = "Tensors with values that are NaN or infinite"
    HUGE = "Tensors with values far out of range, as from an overflowed or damaged scale"
    ZEROED = "Tensors that are zeroed, wholly or in part"
    DEAD_ROWS = "Tensors with rows of zeros, as the dead neurons of a sound model give too"


def unread(gguf: Gguf, scans: Scans) -> Iterator[NotRun]:
    if tensors := [tensor for name, tensor in gguf.tensors.items() if tensor.weights and name not in scans]:
        types = ", ".join(sorted({tensor.type_name for tensor in tensors})[:5])
        reason = f"This llama.cpp cannot decode {types}, which leaves {len(tensors):,} of the tensors unread."
        yield NotRun(check=CHECK, reason=reason)


def judge_scales(gguf: Gguf, scans: Scans) -> Iterator[Finding]:
    unusable = []
    for name, scan in scans.items():
        weight = gguf.tensors.get(f"{name.rpartition('.')[0]}.weight")
        is_of_format = weight and weight.type_name in ("NVFP4", "F8_E4M3") and name.endswith(SCALE_SUFFIXES)
        if is_of_format and not scan.not_finite and not 0 < scan.lowest <= scan.highest < _LARGEST_NORM:
            unusable.append(f"{name} ({scan.lowest if scan.lowest <= 0 else scan.highest:.3g})")
    yield from grouped(CHECK, "Scales that are zero, negative or far out of range", unusable, CONVERT_AGAIN)


def judge_alone(gguf: Gguf, scans: Scans) -> Iterator[Finding]:
    for oddity, evidence in oddities(gguf, scans).items():
        subjects = [f"{name} ({text})" for name, text in evidence.items()]
        if oddity is Oddity.DEAD_ROWS:
            yield from grouped(CHECK, oddity.value, subjects, "Only the source can tell.", "warning")
        else:
            yield from grouped(CHECK, oddity.value, subjects, CONVERT_AGAIN)


def oddities(gguf: Gguf, scans: Scans) -> dict[Oddity, dict[str, str]]:
    """The evidence for each, by tensor. Of one that has a reference, only what is not finite."""
    siblings: dict[str, list[Scan]] = defaultdict(list)
    for name, scan in scans.items():
        siblings[layer_and_role(name)[1]].append(scan)
    found: dict[Oddity, dict[str, str]] = {oddity: {} for oddity in Oddity}
    for name, scan in scans.items():
        tensor, alike = gguf.tensors[name], siblings[layer_and_role(name)[1]]
        if scan.not_finite:
            found[Oddity.NOT_FINITE][name] = f"{scan.not_finite:,} of {tensor.weights:,}"
        elif scan.errors is None and (verdict := _zeros(tensor, scan, alike) or _range(tensor, scan, alike)):
            found[verdict[0]][name] = verdict[1]
    return found


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.name.endswith(".weight") and len(tensor.shape) > 1 and min(tensor.shape[:2]) >= 32


def _zeros(tensor: Tensor, scan: Scan, alike: list[Scan]) -> tuple[Oddity, str] | None:
    zeros, width = scan.zeros, tensor.shape[0]
    if not scan.largest and (_is_matrix(tensor) or tensor.name.endswith("_norm.weight")):
        return Oddity.ZEROED, "all of it"
    if not _is_matrix(tensor) or not zeros.weights:
        return None
    # Padding to a rounder size ends a row or a matrix, and is alike in every layer.
    end = zeros.stretch_start + zeros.stretch
    is_alike = len(alike) > 1 and all(other.zeros.stretch == zeros.stretch for other in alike)
    is_padding = is_alike and end % (width if zeros.stretch < width else width * tensor.shape[1]) == 0
    rows, run = tensor.weights // width, zeros.stretch / width
    if zeros.stretch_start % width or zeros.stretch % width:
        is_long = zeros.stretch >= _LEAST_STRETCH and not is_padding
    elif tensor.name in (EMBEDDING, OUTPUT):
        is_long = run >= _LEAST_ZERO_TOKENS
    else:
        # Sound mixtures have dead experts.
        is_long = run >= _LEAST_ZERO_ROWS and len(tensor.shape) == 2 and not is_padding
    # Dead neurons are scattered, so a run of them is as likely as their share makes it.
    elsewhere = (zeros.weights - zeros.stretch) / tensor.weights
    if is_long and rows * elsewhere**run < _CHANCE:
        return Oddity.ZEROED, f"{zeros.stretch:,} weights on end, from row {zeros.stretch_start // width:,}"
    if zeros.rows >= _LEAST_ZERO_ROWS and layer_and_role(tensor.name)[1] in _WRITES_THE_RESIDUAL:
        return Oddity.ZEROED, f"{zeros.rows:,} of {rows:,} rows"
    return _range(tensor, scan, alike) or ((Oddity.DEAD_ROWS, f"{zeros.rows:,} of {rows:,}") if zeros.rows else None)


def _range(tensor: Tensor, scan: Scan, alike: list[Scan]) -> tuple[Oddity, str] | None:
    if not _is_matrix(tensor):
        is_huge = tensor.name.endswith(("_norm.weight", ".bias")) and scan.largest > _LARGEST_NORM
        return (Oddity.HUGE, f"{scan.largest:.3g}") if is_huge else None
    if scan.largest > max(_LEAST_OUTLIER, _OUTLIER_FACTOR * scan.typical) or scan.typical > _LEAST_OUTLIER:
        return Oddity.HUGE, f"{scan.largest:.3g} among weights of about {scan.typical:.2g}"
    usual = statistics.median(other.typical for other in alike)
    if len(alike) >= _LEAST_SIBLINGS and scan.typical > _SIBLING_FACTOR * usual > 0:
        return Oddity.HUGE, f"about {scan.typical:.2g}, and {usual:.2g} in other layers"
    return None
