"""Checks a GGUF's true bits per weight against its type, and how much of it the importance matrix covered."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantship.api.findings import Finding, NotRun, group_findings
from quantship.core.errors import BadArtifactError, Severity
from quantship.core.step import StoredFile
from quantship.formats.gguf.artifact import GgufArtifact, bits_per_weight
from quantship.formats.gguf.checks.hyperparameters import count_main_layers
from quantship.formats.gguf.tune.choices import bits_of
from quantship.source.gguf import stem_of
from quantship.source.gguf_header import MAGIC, TENSOR_TYPES, Gguf, Tensor, layer_and_role, read_header, type_shares

_BITS_CHECK = "bits"
# The main tensor type of each llama-quantize mix whose name does not start with that type.
_MAIN_TYPES = {"IQ2_S": "IQ2_XS", "IQ2_M": "IQ2_S", "IQ3_XS": "IQ3_XXS", "IQ3_M": "IQ3_S"}
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_FALLBACK_BELOW_4_BITS = "Q4_0"
_TYPE_IN_NAME = re.compile(r"(?<![A-Z0-9])(?:[IT]?Q\d(?:_[A-Z0-9]{1,3}(?![A-Z0-9]))*|(?:NV|MX)FP4|B?F(?:16|32)$)")
_TYPE_OF_SOMETHING_ELSE = re.compile(r"(?<![a-z])(from|via|emb|out|ffn|attn|tensor)", re.IGNORECASE)
_STATED_BITS, _STATED_TOLERANCE = re.compile(r"-(?:tuned(?:-.+)?|repaired)-(\d+\.\d\d)bpw(?:-\w+)?$"), 0.01
# Some source models come in these types, and llama-quantize may keep them whatever type is requested.
_SOURCE_TYPES = ("MXFP4", "NVFP4", "F8_E4M3")
# Limits on the ratio of actual to expected bits. The limit is looser below 4 bits, where publishers mix types freely.
_TOO_FEW, _TOO_FEW_BELOW_4_BITS, _FEWER, _FAR_MORE = 0.9, 0.8, 0.97, 1.4
_NOTABLE_FALLBACK_SHARE = 0.1
_IMATRIX_CHECK = "imatrix"
_KEYS = "quantize.imatrix."
_SUMS = ".in_sum2"
# The share of matrices that need an entry. It is below 1 because llama-imatrix skips a few kinds of small matrix.
_ENOUGH_ENTRIES = 0.9
_MORE_TEXT = "These weights had no importance data. Recompute the importance matrix on a longer, more varied text."
_Imatrix = dict[str, NDArray[np.float32]]
"""An importance matrix: by tensor name, the sum of squared activations for each column of each expert."""


def check_bits(artifact: GgufArtifact, gguf: Gguf, reference: Gguf | None) -> Iterator[Finding | NotRun]:
    tensors = [tensor for tensor in gguf.tensors.values() if tensor.weights]
    matrices = [tensor for tensor in tensors if is_layer_matrix(tensor)]
    if not matrices:
        yield NotRun(check=_BITS_CHECK, reason="The file has no layers with weight matrices.")
        return
    shares = ", ".join(f"{name} {share:.0%}" for name, share in type_shares(matrices).items() if share >= 0.005)
    bits = bits_per_weight(tensors)
    message = f"The file has {bits:.2f} bits per weight, and {bits_per_weight(matrices):.2f} in its layers ({shares})."
    yield Finding(check=_BITS_CHECK, severity="info", message=message)
    if (stated := parse_bits_from_name(artifact.path)) is not None:
        # A tuned file has a type per tensor, so its name states only the average.
        if abs(stated - bits) > _STATED_TOLERANCE:
            message = f"The file name says {stated:.2f} bits per weight, but the file has {bits:.2f}. Rename the file."
            yield Finding(check=_BITS_CHECK, severity="error", message=message)
        return
    names = (gguf.declared_type, _type_in_name(stem_of(artifact.path)), artifact.variant)
    claims: dict[str, str] = {}
    for name in filter(None, names):
        if main := _main_type(name):
            claims.setdefault(main, name)
    if not claims or any(tensor.type_name not in TENSOR_TYPES for tensor in matrices):
        reason = "The expected bits per weight are unknown: the file's type is not a standard llama.cpp type."
        yield NotRun(check=_BITS_CHECK, reason=reason)
        return
    for main, name in claims.items():
        for severity, message in _compare_with_label(name, main, matrices, reference):
            yield Finding(check=_BITS_CHECK, severity=severity, message=f"{message} Layer types: {shares}.")


def parse_bits_from_name(path: Path) -> float | None:
    """Parse the bits per weight from the name of a tuned or repaired file."""
    return float(match[1]) if (match := _STATED_BITS.search(stem_of(path))) else None


def is_layer_matrix(tensor: Tensor) -> bool:
    """Whether this is a layer tensor that llama-quantize quantizes. The answer may be wrong for a few small ones."""
    layer, role = layer_and_role(tensor.name)
    is_kept = any(word in role for word in ("norm", "gate_inp", "conv")) or tensor.shape[0] < 32
    return layer is not None and len(tensor.shape) > 1 and role.endswith(".weight") and not is_kept


def _compare_with_label(
    name: str, main: str, matrices: list[Tensor], reference: Gguf | None
) -> Iterator[tuple[Severity, str]]:
    total = sum(tensor.weights for tensor in matrices)
    targets = [(tensor, _expected_bits(main, tensor, reference)) for tensor in matrices]
    expected = sum(tensor.weights * bits for tensor, bits in targets) / total
    below = sum(tensor.weights for tensor, bits in targets if bits_of(tensor.type_name) < bits) / total
    actual = bits_per_weight(matrices)
    figures = f"The file is labelled {name}, which should give {expected:.2f} bits per weight, but has {actual:.2f}."
    if actual < (_TOO_FEW if expected > 4 else _TOO_FEW_BELOW_4_BITS) * expected and below > 0.5:
        yield "error", f"{figures} Quantize it again, or label it with its real type."
    elif actual < _FEWER * expected or (actual > _FAR_MORE * expected and main not in _SOURCE_TYPES):
        yield "warning", figures
    block = TENSOR_TYPES[main].block_weights
    narrow = sum(tensor.weights for tensor in matrices if tensor.shape[0] % block) / total
    if narrow >= _NOTABLE_FALLBACK_SHARE and actual >= _FEWER * expected:
        reason = f"{narrow:.0%} of its layer weights are in rows whose length is not a multiple of {block}"
        yield "warning", f"The file mixes types: {reason}, so llama-quantize cannot use the labelled type for them."


def _expected_bits(main: str, tensor: Tensor, reference: Gguf | None) -> float:
    if tensor.type_name in _SOURCE_TYPES and not reference:
        return bits_of(tensor.type_name)
    options = (main, _FALLBACKS.get(main, _FALLBACK_BELOW_4_BITS if bits_of(main) < 4.5 else main), "F16")
    bits = bits_of(next(name for name in options if tensor.shape[0] % TENSOR_TYPES[name].block_weights == 0))
    original = reference.tensors.get(tensor.name) if reference else None
    return min(bits, bits_of(original.type_name)) if original and original.type_name in _SOURCE_TYPES else bits


def _main_type(name: str) -> str | None:
    name = _MAIN_TYPES.get(name, name)
    return next((kind for kind in TENSOR_TYPES if name == kind or name.startswith(f"{kind}_")), None)


def _type_in_name(stem: str) -> str | None:
    """Find the quantization type in a file name.

    Return None if the name has several types, or a type that may describe something else, such as only the embedding.
    """
    names = _TYPE_IN_NAME.findall(stem.upper())
    return str(names[0]) if len(names) == 1 and not _TYPE_OF_SOMETHING_ELSE.search(stem) else None


def check_imatrix(gguf: Gguf, imatrix: StoredFile | None) -> Iterator[Finding | NotRun]:
    layers = count_main_layers(gguf)
    # Leave out the MTP head's matrices, because calibration never runs them.
    matrices = [
        tensor
        for tensor in gguf.tensors.values()
        if tensor.weights and is_layer_matrix(tensor) and (layer_and_role(tensor.name)[0] or 0) < layers
    ]
    if not was_made_with_imatrix(gguf) or not matrices:
        yield NotRun(check=_IMATRIX_CHECK, reason="The file was made without an importance matrix.")
    elif imatrix is None:
        yield from _check_recorded_coverage(gguf, matrices)
    else:
        try:
            entries = _read_imatrix(imatrix.path)
        except (BadArtifactError, ValueError, struct.error):
            yield NotRun(check=_IMATRIX_CHECK, reason=f"{imatrix.path.name} cannot be read as an importance matrix.")
        else:
            yield from _check_matrix_coverage(entries, matrices)


def was_made_with_imatrix(gguf: Gguf) -> bool:
    return any(key.startswith(_KEYS) for key in gguf.keys)


def _check_recorded_coverage(gguf: Gguf, matrices: list[Tensor]) -> Iterator[Finding | NotRun]:
    entries, chunks = (gguf.integer(f"{_KEYS}{key}_count") for key in ("entries", "chunks"))
    if entries is None:
        yield NotRun(check=_IMATRIX_CHECK, reason="The file does not record the size of its importance matrix.")
        return
    origin = f", from {chunks:,} chunks of text" if chunks else ""
    message = f"The file's importance matrix had {entries:,} entries for {len(matrices):,} matrices{origin}."
    is_short = entries < _ENOUGH_ENTRIES * len(matrices)
    yield Finding(check=_IMATRIX_CHECK, severity="warning" if is_short else "info", message=message)
    if any(len(tensor.shape) > 2 for tensor in matrices):
        reason = "Expert coverage was not checked: that needs the importance matrix file."
        yield NotRun(check=_IMATRIX_CHECK, reason=reason)


def _check_matrix_coverage(entries: _Imatrix, matrices: list[Tensor]) -> Iterator[Finding]:
    uncovered, unusable, unreached = [], [], []
    experts = reached = 0
    for tensor in matrices:
        width, _, count = (*tensor.shape, 1)[:3]
        if (sums := entries.get(tensor.name)) is None:
            uncovered.append(tensor.name)
        elif len(sums) != width * count or not (np.isfinite(sums) & (sums >= 0)).all():
            unusable.append(tensor.name)
        else:
            idle = int(np.count_nonzero(~sums.reshape(count, width).any(axis=1)))
            if count > 1:
                experts, reached = experts + count, reached + count - idle
                if idle:
                    unreached.append(f"{tensor.name} ({idle} of {count})")
            elif idle:
                uncovered.append(tensor.name)
    covered = len(matrices) - len(uncovered) - len(unusable)
    of_experts = f", and {reached:,} of their {experts:,} experts" if experts else ""
    message = f"The importance matrix covers {covered:,} of {len(matrices):,} matrices{of_experts}."
    yield Finding(check=_IMATRIX_CHECK, severity="info", message=message)
    next_step = "Recompute the importance matrix from this model."
    problem = "Importance matrix entries with the wrong size, or with negative, NaN or infinite values"
    yield from group_findings(_IMATRIX_CHECK, problem, unusable, next_step)
    problem = "Matrices that the importance matrix does not cover"
    yield from group_findings(_IMATRIX_CHECK, problem, uncovered, next_step, "warning" if covered else "error")
    yield from group_findings(
        _IMATRIX_CHECK, "Experts that no calibration token was routed to", unreached, _MORE_TEXT, "warning"
    )


def _read_imatrix(path: Path) -> _Imatrix:
    data = np.memmap(path, mode="r").data
    if data[:4] == MAGIC:
        return {
            tensor.name.removesuffix(_SUMS): np.frombuffer(data, "<f4", tensor.size_bytes // 4, tensor.offset)
            for tensor in read_header(path).tensors
            if tensor.name.endswith(_SUMS)
        }
    # llama.cpp's legacy format: an entry count, then each entry's name, call count and values.
    entries, position = {}, 4
    for _ in range(struct.unpack_from("<I", data)[0]):
        (length,) = struct.unpack_from("<I", data, position)
        if not 0 < length < 1024:
            raise ValueError("no name")
        name, _, count = struct.unpack_from(f"<{length}sII", data, position + 4)
        entries[name.decode()] = np.frombuffer(data, "<f4", count, position + 12 + length)
        position += 12 + length + 4 * count
    return entries
