"""A GGUF's true bits per weight, against those that its type and its name promise."""

import re
from collections.abc import Iterator
from pathlib import Path

from quantship.errors import Severity
from quantship.gate.report import Finding, NotRun
from quantship.variant.gguf.artifact import Artifact, Gguf, bits_per_weight, layer_and_role, type_shares
from quantship.variant.gguf.found import stem_of
from quantship.variant.gguf.header import TENSOR_TYPES, Tensor

CHECK = "bits"
# llama-quantize's choice, where the name of a mix does not begin with that of its main type.
_MAIN_TYPES = {"IQ2_S": "IQ2_XS", "IQ2_M": "IQ2_S", "IQ3_XS": "IQ3_XXS", "IQ3_M": "IQ3_S"}
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_FALLBACK_BELOW_4_BITS = "Q4_0"
_TYPE_IN_NAME = re.compile(r"(?<![A-Z0-9])(?:[IT]?Q\d(?:_[A-Z0-9]{1,3}(?![A-Z0-9]))*|(?:NV|MX)FP4|B?F(?:16|32)$)")
_TYPE_OF_SOMETHING_ELSE = re.compile(r"(?<![a-z])(from|via|emb|out|ffn|attn|tensor)", re.IGNORECASE)
_STATED_BITS, _STATED_TOLERANCE = re.compile(r"-(?:tuned-.+|repaired)-(\d+\.\d\d)bpw$"), 0.01
# Sources are published in these, and llama-quantize can leave them as they are under any name.
_SOURCE_TYPES = ("MXFP4", "NVFP4", "F8_E4M3")
# Shares of the promised bits. Below 4 bits, publishers mix freely within a family of types.
_TOO_FEW, _TOO_FEW_BELOW_4_BITS, _FEWER, _FAR_MORE = 0.9, 0.8, 0.97, 1.4
_NOTABLE_FALLBACK_SHARE = 0.1


def check_bits(artifact: Artifact, gguf: Gguf, reference: Gguf | None) -> Iterator[Finding | NotRun]:
    tensors = [tensor for tensor in gguf.tensors.values() if tensor.weights]
    matrices = [tensor for tensor in tensors if is_layer_matrix(tensor)]
    if not matrices:
        yield NotRun(check=CHECK, reason="It has no layers with matrices.")
        return
    shares = ", ".join(f"{name} {share:.0%}" for name, share in type_shares(matrices).items() if share >= 0.005)
    holds = f"{bits_per_weight(tensors):.2f} bits per weight, and {bits_per_weight(matrices):.2f} in its layers"
    yield Finding(check=CHECK, severity="info", message=f"It holds {holds} ({shares}).")
    if (stated := stated_bits(artifact.path)) is not None:
        # A tuned file's types are chosen one by one, so its name promises only their sum.
        if abs(stated - bits_per_weight(tensors)) > _STATED_TOLERANCE:
            message = f"Its name says {stated:.2f} bits per weight, and it holds {bits_per_weight(tensors):.2f}."
            yield Finding(check=CHECK, severity="error", message=f"{message} Name it for what it is.")
        return
    names = (gguf.declared_type, _type_in_name(stem_of(artifact.path)), artifact.variant)
    claims: dict[str, str] = {}
    for name in filter(None, names):
        if main := _main_type(name):
            claims.setdefault(main, name)
    if not claims or any(tensor.type_name not in TENSOR_TYPES for tensor in matrices):
        yield NotRun(check=CHECK, reason="Its type is none of llama.cpp's own, so nothing says what it should hold.")
        return
    for main, name in claims.items():
        for severity, message in _substitutions(name, main, matrices, reference):
            yield Finding(check=CHECK, severity=severity, message=f"{message} Its layers are {shares}.")


def stated_bits(path: Path) -> float | None:
    """Those in the name of a tuned or repaired file."""
    return float(match[1]) if (match := _STATED_BITS.search(stem_of(path))) else None


def is_layer_matrix(tensor: Tensor) -> bool:
    """Those that llama-quantize takes, give or take a few small ones."""
    layer, role = layer_and_role(tensor.name)
    is_kept = any(word in role for word in ("norm", "gate_inp", "conv")) or tensor.shape[0] < 32
    return layer is not None and len(tensor.shape) > 1 and role.endswith(".weight") and not is_kept


def _substitutions(
    name: str, main: str, matrices: list[Tensor], reference: Gguf | None
) -> Iterator[tuple[Severity, str]]:
    total = sum(tensor.weights for tensor in matrices)
    promises = [(tensor, _promised_bits(main, tensor, reference)) for tensor in matrices]
    promised = sum(tensor.weights * bits for tensor, bits in promises) / total
    below = sum(tensor.weights for tensor, bits in promises if _bits(tensor.type_name) < bits) / total
    held = bits_per_weight(matrices)
    figures = f"It is called {name}, which gives these shapes {promised:.2f} bits per weight, and holds {held:.2f}."
    if held < (_TOO_FEW if promised > 4 else _TOO_FEW_BELOW_4_BITS) * promised and below > 0.5:
        yield "error", f"{figures} Quantize it again, or name it for what it is."
    elif held < _FEWER * promised or (held > _FAR_MORE * promised and main not in _SOURCE_TYPES):
        yield "warning", figures
    block = TENSOR_TYPES[main].block_weights
    narrow = sum(tensor.weights for tensor in matrices if tensor.shape[0] % block) / total
    if narrow >= _NOTABLE_FALLBACK_SHARE and held >= _FEWER * promised:
        reason = f"{narrow:.0%} of its layers' weights are in rows that are no multiple of {block}"
        yield "warning", f"It is called {name}, but {reason}, for which llama-quantize takes other types."


def _promised_bits(main: str, tensor: Tensor, reference: Gguf | None) -> float:
    if tensor.type_name in _SOURCE_TYPES and not reference:
        return _bits(tensor.type_name)
    options = (main, _FALLBACKS.get(main, _FALLBACK_BELOW_4_BITS if _bits(main) < 4.5 else main), "F16")
    bits = _bits(next(name for name in options if tensor.shape[0] % TENSOR_TYPES[name].block_weights == 0))
    original = reference.tensors.get(tensor.name) if reference else None
    return min(bits, _bits(original.type_name)) if original and original.type_name in _SOURCE_TYPES else bits


def _bits(type_name: str) -> float:
    return 8 * TENSOR_TYPES[type_name].block_bytes / TENSOR_TYPES[type_name].block_weights


def _main_type(name: str) -> str | None:
    name = _MAIN_TYPES.get(name, name)
    return next((kind for kind in TENSOR_TYPES if name == kind or name.startswith(f"{kind}_")), None)


def _type_in_name(stem: str) -> str | None:
    """None for a name with several, of which one may be the embedding's or the source's."""
    names = _TYPE_IN_NAME.findall(stem.upper())
    return str(names[0]) if len(names) == 1 and not _TYPE_OF_SOMETHING_ELSE.search(stem) else None
