"""Judges each tensor's distance from the reference by what its type should give."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from quantship.gate.report import Finding
from quantship.gate.static.bits import stated_bits
from quantship.gate.static.imatrix import was_made_with_imatrix
from quantship.gate.static.scan import Distance, Errors, Scan, Scans
from quantship.gate.static.weights import CHECK, Oddity
from quantship.gate.static.wording import CONVERT_AGAIN, grouped
from quantship.variant.gguf.artifact import Gguf
from quantship.variant.gguf.header import Tensor

# Multiples of plain rounding's error. The room is for methods such as GPTQ, which give up nearness on purpose.
_WHOLE_SLACK, _ROW_SLACK, _BLOCK_SLACK = 2.0, 3.0, 4.5
# A row of unrelated weights is 1.41 off, which is less than three times the error of the smallest types.
_ROW_CEILING, _LEAST_ROW_SLACK = 1.25, 1.7
_IGNORE_THE_IMATRIX = ("F32", "F16", "BF16", "F8_E4M3", "Q8_0", "MXFP4", "NVFP4")
_SHRINKAGE = 0.7
_FEW_BLOCKS_WIDTH = 512
_FAR = "Tensors further from the source than their type explains"
_STARVED = "Experts with blocks that were rounded away, as happens to columns that calibration never activated"


@dataclass(frozen=True)
class _Allowance:
    """Errors that are no fault, whatever plain rounding gives."""

    row: float
    block: float
    drift: float
    drift_per_error: float


_PLAIN = _Allowance(row=0, block=0, drift=0.02, drift_per_error=0.12)
# An importance matrix fits a block's scale to its few columns that matter, and lets the others go. That moves a
# scale by up to a half. With an offset to fit as well, or with uneven steps, it can lose the block.
_FITTED = _Allowance(row=0.5, block=0.75, drift=0.03, drift_per_error=0.25)
_FITTED_FREELY = _Allowance(row=0.5, block=1.5, drift=0.03, drift_per_error=0.25)
_FREELY_FITTED_TYPES = ("Q4_1", "Q5_1", "IQ")


def judge_errors(gguf: Gguf, scans: Scans) -> Iterator[Finding]:
    has_imatrix = was_made_with_imatrix(gguf)
    found: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for name, scan in scans.items():
        tensor = gguf.tensors[name]
        allowance = _allowance(tensor, has_imatrix)
        if scan.errors and not scan.not_finite and (fault := _fault(tensor, scan.errors, allowance)):
            problem, size, evidence = fault
            is_starved = allowance is not _PLAIN and _is_starved(tensor, scan, scan.errors)
            found[_STARVED if is_starved else problem].append((-size, f"{name} ({evidence})"))
    for problem, faults in found.items():
        subjects = [subject for _, subject in sorted(faults)]
        if problem == _STARVED:
            yield from grouped(CHECK, problem, subjects, "Calibrate on a longer and more varied text.", "warning")
        else:
            yield from grouped(CHECK, problem, subjects, CONVERT_AGAIN)


def _allowance(tensor: Tensor, has_imatrix: bool) -> _Allowance:
    """Compensated rounding is a fit to the calibration text too, also in Q8_0 and without an importance matrix."""
    is_compensated = stated_bits(tensor.path) is not None and tensor.type_name.startswith(("Q", "IQ"))
    if not is_compensated and (not has_imatrix or tensor.type_name in _IGNORE_THE_IMATRIX):
        return _PLAIN
    return _FITTED_FREELY if tensor.type_name.startswith(_FREELY_FITTED_TYPES) else _FITTED


def _fault(tensor: Tensor, errors: Errors, allowance: _Allowance) -> tuple[str, float, str] | None:
    """The likeliest account of what is wrong, how bad it is, and the evidence."""

    def off(distance: Distance) -> str:
        return f"{distance.error:.1%} off, where {tensor.type_name} gives {distance.expected:.1%}"

    whole, row, block = errors.whole, errors.row, errors.block
    if errors.zeroed_weights:
        share = errors.zeroed_weights / tensor.weights
        return Oddity.ZEROED.value, share, f"{errors.zeroed_weights:,} of {tensor.weights:,} weights"
    drift = abs(errors.gain - errors.expected_gain)
    # A fit by least squares shrinks the weights, and the more so the fewer bits it has.
    shrinkage = _SHRINKAGE * whole.expected**2 if errors.gain < errors.expected_gain and allowance is not _PLAIN else 0
    has_drifted = drift > allowance.drift + allowance.drift_per_error * whole.expected + shrinkage
    # Unrelated weights lower the gain too, but leave an error that no factor explains.
    is_even = row.error < _ROW_SLACK * whole.error
    if has_drifted and is_even and whole.error < 1.1 * math.hypot(drift, _WHOLE_SLACK * errors.gain * whole.expected):
        return "Tensors that are the source's times a factor", drift, f"{errors.gain / errors.expected_gain:.3g}"
    if whole.ratio > _WHOLE_SLACK and is_even:
        return _FAR, whole.ratio, off(whole)
    is_row_far = row.ratio > _ROW_SLACK or (row.error > _ROW_CEILING and row.ratio > _LEAST_ROW_SLACK)
    if is_row_far and row.error > (allowance.row if tensor.shape[0] >= _FEW_BLOCKS_WIDTH else allowance.block):
        return "Tensors with rows that are not the source's", row.ratio, f"row {row.row:,} is {off(row)}"
    if block.ratio > _BLOCK_SLACK and block.error > allowance.block:
        return "Tensors with blocks that are not the source's", block.ratio, f"one in row {block.row:,} is {off(block)}"
    return (_FAR, whole.ratio, off(whole)) if has_drifted or whole.ratio > _WHOLE_SLACK else None


def _is_starved(tensor: Tensor, scan: Scan, errors: Errors) -> bool:
    """Under a ReLU, an expert that saw few tokens has columns of no importance. They go from every row alike."""
    is_partial = not scan.zeros.rows and errors.row.error < 1 and errors.block.error < _ROW_CEILING
    return tensor.name.endswith("ffn_down_exps.weight") and is_partial and errors.zeroed_weights >= tensor.shape[1]
