"""Judges what the scan measured: against the reference where there is one, else by what no sound model has."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum

from quantship.gate.report import Finding, NotRun
from quantship.gate.static.layout import SCALE_SUFFIXES
from quantship.gate.static.scan import Distance, Errors, Scan, Scans
from quantship.gate.static.wording import CONVERT_AGAIN, grouped
from quantship.variant.gguf.artifact import EMBEDDING, OUTPUT, Gguf, layer_and_role
from quantship.variant.gguf.header import Tensor

CHECK = "weights"
# Errors as multiples of plain rounding's. An importance matrix and GPTQ give up nearness on purpose.
_WHOLE_SLACK, _ROW_SLACK, _BLOCK_SLACK = 2.0, 3.0, 4.5
# A row of unrelated weights is 1.41 away. Three times the error of the smallest types would let that through.
_ROW_CEILING, _LEAST_ROW_SLACK = 1.0, 1.7
_GAIN_SLACK, _GAIN_SLACK_PER_SQUARED_ERROR = 0.02, 0.6
# Without a reference.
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


def judge_errors(gguf: Gguf, scans: Scans) -> Iterator[Finding]:
    found: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for name, scan in scans.items():
        if scan.errors and not scan.not_finite and (fault := _fault(gguf.tensors[name], scan.errors)):
            problem, size, evidence = fault
            found[problem].append((-size, f"{name} ({evidence})"))
    for problem, faults in found.items():
        yield from grouped(CHECK, problem, [subject for _, subject in sorted(faults)], CONVERT_AGAIN)


def _fault(tensor: Tensor, errors: Errors) -> tuple[str, float, str] | None:
    """The likeliest account of what is wrong, how bad it is, and the evidence."""

    def off(distance: Distance) -> str:
        return f"{distance.error:.1%} off, where {tensor.type_name} gives {distance.expected:.1%}"

    whole, row, block = errors.whole, errors.row, errors.block
    if errors.zeroed_weights:
        share = errors.zeroed_weights / tensor.weights
        return Oddity.ZEROED.value, share, f"{errors.zeroed_weights:,} of {tensor.weights:,} weights"
    drift = abs(errors.gain - errors.expected_gain)
    is_scaled = drift > _GAIN_SLACK + _GAIN_SLACK_PER_SQUARED_ERROR * whole.expected**2
    # Unrelated weights lower the gain too, but leave an error that no factor explains.
    if is_scaled and whole.error < 1.1 * math.hypot(drift, _WHOLE_SLACK * errors.gain * whole.expected):
        return "Tensors that are the source's times a factor", drift, f"{errors.gain / errors.expected_gain:.3g}"
    if whole.ratio > _WHOLE_SLACK or (is_scaled and row.ratio < 2 * whole.ratio):
        return "Tensors further from the source than their type explains", whole.ratio, off(whole)
    if row.ratio > _ROW_SLACK or (row.error > _ROW_CEILING and row.ratio > _LEAST_ROW_SLACK):
        return "Tensors with rows that are not the source's", row.ratio, f"row {row.row:,} is {off(row)}"
    if block.ratio > _BLOCK_SLACK:
        return "Tensors with blocks that are not the source's", block.ratio, f"one in row {block.row:,} is {off(block)}"
    return ("Tensors further from the source than their type explains", whole.ratio, off(whole)) if is_scaled else None


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.name.endswith(".weight") and len(tensor.shape) > 1 and min(tensor.shape[:2]) >= 32


def _zeros(tensor: Tensor, scan: Scan, alike: list[Scan]) -> tuple[Oddity, str] | None:
    zeros, width = scan.zeros, tensor.shape[0]
    if not scan.largest and (_is_matrix(tensor) or tensor.name.endswith("_norm.weight")):
        return Oddity.ZEROED, "all of it"
    # Padding to a rounder size is alike in every layer.
    is_padding = len(alike) > 1 and all(other.zeros.stretch_start == zeros.stretch_start for other in alike)
    is_padding = is_padding and all(other.zeros.stretch == zeros.stretch for other in alike)
    ends_the_matrix = (zeros.stretch_start + zeros.stretch) % (width * (*tensor.shape, 1)[1]) == 0
    if not _is_matrix(tensor) or not zeros.weights:
        return None
    rows, run = tensor.weights // width, zeros.stretch / width
    if zeros.stretch_start % width or zeros.stretch % width:
        is_long = zeros.stretch >= _LEAST_STRETCH and not is_padding
    elif tensor.name in (EMBEDDING, OUTPUT):
        is_long = run >= _LEAST_ZERO_TOKENS
    else:
        # Sound mixtures have dead experts.
        is_long = run >= _LEAST_ZERO_ROWS and len(tensor.shape) == 2 and not (is_padding and ends_the_matrix)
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
