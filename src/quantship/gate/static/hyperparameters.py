"""A GGUF's architecture keys, as llama.cpp will take them: are they plausible, and are they the reference's?"""

import math
import re
from collections.abc import Iterator
from typing import Any, TypeGuard

from quantship.gate.report import Finding
from quantship.gate.static.wording import CONVERT_AGAIN, differs, grouped, shown
from quantship.variant.gguf.artifact import EMBEDDING, Gguf

CHECK = "hyperparameters"
EPSILONS = ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")
_MAX_LAYERS = 4096
_REQUIRED = ("block_count", "context_length", "embedding_length")
# Wider than the published models' range.
_PLAUSIBLE = {
    "block_count": (1, _MAX_LAYERS),
    "context_length": (64, 2**31),
    "embedding_length": (1, 2**20),
    "attention.head_count": (0, 4096),
    "attention.head_count_kv": (0, 4096),
    "rope.freq_base": (500, 1e12),
    "rope.scaling.factor": (0.1, 1e4),
    "expert_weights_scale": (0.01, 1000),
    **dict.fromkeys(EPSILONS, (1e-20, 2e-3)),
}
_DEFAULTS = {
    "rope.freq_base": 10000.0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_beta_fast": 32.0,
    "rope.scaling.yarn_beta_slow": 1.0,
    "attention.causal": True,
    "attention.sliding_window": 0,
    "attention.max_alibi_bias": 0.0,
    "expert_count": 0,
    "expert_used_count": 0,
    "leading_dense_block_count": 0,
}
# llama.cpp reads 0 as 1 for these.
_ONE_UNLESS_STATED = ("rope.scaling.factor", "expert_weights_scale", "expert_group_count", "expert_group_used_count")
# Where these are absent, the model computes something else. Of other keys, only the architecture's code can tell.
_NEVER_IDLE = re.compile(r".*(epsilon|_length|_scale|softcapping|head_count)|block_count|ssm\..*")


def main_layers(gguf: Gguf) -> int:
    """Without those of an MTP head."""
    count, mtp = (gguf.integer(f"{gguf.architecture}.{key}") or 0 for key in ("block_count", "nextn_predict_layers"))
    return min(max(count - mtp, 0), _MAX_LAYERS)


def stated(gguf: Gguf) -> dict[str, Any]:
    """Without the architecture's prefix. A list with one value for every layer becomes that value."""
    prefix, layers = f"{gguf.architecture}.", main_layers(gguf)
    values = {key.removeprefix(prefix): gguf.value(key) for key in gguf.keys if key.startswith(prefix)}
    for key, value in values.items():
        if isinstance(value, list) and layers and len(value) == gguf.integer(f"{prefix}block_count"):
            values[key] = value[0] if len(set(value[:layers])) == 1 else value[:layers]
    return values


def effective(gguf: Gguf) -> dict[str, Any]:
    """With llama.cpp's defaults, and one spelling for settings that come to the same."""
    values = _DEFAULTS | stated(gguf)
    values["block_count"] = main_layers(gguf)
    values.pop("nextn_predict_layers", None)
    values.setdefault("rope.scaling.factor", values.pop("rope.scale_linear", 0))
    values |= {key: values.get(key) or 1 for key in _ONE_UNLESS_STATED}
    scaling = values.setdefault("rope.scaling.type", "linear")
    if scaling == "none" or (scaling in ("linear", "yarn") and values["rope.scaling.factor"] == 1):
        values |= {"rope.scaling.type": "none", "rope.scaling.factor": 1}
    values.setdefault("rope.scaling.original_context_length", values.get("context_length"))
    if values["rope.scaling.type"] in ("none", "linear"):
        del values["rope.scaling.original_context_length"]
    window, context = values["attention.sliding_window"], values.get("context_length")
    if is_number(window) and is_number(context) and window >= context:
        values["attention.sliding_window"] = 0
    heads, width = values.get("attention.head_count"), values.get("embedding_length")
    values.setdefault("attention.head_count_kv", heads)
    heads = heads[0] if isinstance(heads, list) and heads else heads
    if isinstance(heads, int) and isinstance(width, int) and heads > 0:
        values.setdefault("attention.value_length", width // heads)
        values.setdefault("rope.dimension_count", values.setdefault("attention.key_length", width // heads))
    if embedding := gguf.tensors.get(EMBEDDING):
        values.setdefault("vocab_size", embedding.shape[-1])
    # Newer converters write both, and each architecture reads one.
    for key, other in (EPSILONS, EPSILONS[::-1]):
        values.setdefault(key, values.get(other))
    return {key: value for key, value in values.items() if value is not None}


def is_number(value: object) -> TypeGuard[float]:
    return type(value) in (int, float)


def same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(same, ours, theirs))
    # A GGUF holds 32-bit floats.
    if is_number(ours) and is_number(theirs) and float in (type(ours), type(theirs)):
        return math.isclose(ours, theirs, rel_tol=1e-6)
    return bool(ours == theirs)


def alone(gguf: Gguf) -> Iterator[Finding]:
    if not gguf.architecture:
        yield Finding(check=CHECK, severity="error", message=f"It names no architecture. {CONVERT_AGAIN}")
        return
    given = stated(gguf)
    absent = [key for key in _REQUIRED if key not in given]
    yield from grouped(CHECK, f"Keys that the architecture {shown(gguf.architecture)} lacks", absent, CONVERT_AGAIN)
    odd = [f"{key} is {shown(value)}" for key, value in given.items() if not _is_plausible(key, value)]
    yield from grouped(CHECK, "Values that no sound model has", odd, CONVERT_AGAIN)
    if not odd:
        yield from grouped(CHECK, "Values that contradict the file", list(_contradictions(gguf, given)), CONVERT_AGAIN)


def against_reference(gguf: Gguf, reference: Gguf) -> Iterator[Finding]:
    if gguf.architecture != reference.architecture:
        subject = differs("general.architecture", gguf.architecture, reference.architecture)
        yield from grouped(CHECK, "It is another kind of model", [subject], "Check that it was made from this source.")
        return
    ours, theirs = effective(gguf), effective(reference)
    written = stated(gguf).keys() | stated(reference).keys()
    wrong, unsure = list[str](), list[str]()
    for key in theirs | ours:
        value, expected = ours.get(key), theirs.get(key)
        if not same(value, expected) and (key in written or key.startswith("rope.scaling.")):
            is_certain = key in ours and key in theirs
            is_wrong = is_certain or (_NEVER_IDLE.fullmatch(key) and (value or expected) not in (None, 0, 1))
            (wrong if is_wrong else unsure).append(differs(key, value, expected))
    yield from grouped(CHECK, "Hyperparameters that are not the source's", wrong, CONVERT_AGAIN)
    next_step = "Converters differ in that; it matters only where llama.cpp's default is another value."
    yield from grouped(CHECK, "Keys that only the file or the source's conversion has", unsure, next_step, "warning")


def _is_plausible(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return all(_is_plausible(key, element) for element in set(value))
    if key not in _PLAUSIBLE or (key in _ONE_UNLESS_STATED and value == 0):
        return not (isinstance(value, float) and math.isnan(value))
    lowest, highest = _PLAUSIBLE[key]
    return is_number(value) and bool(lowest <= value <= highest)


def _contradictions(gguf: Gguf, given: dict[str, Any]) -> Iterator[str]:
    numbers = {key: value for key, value in given.items() if type(value) is int}
    heads, shared = numbers.get("attention.head_count"), numbers.get("attention.head_count_kv")
    if heads and shared and heads % shared:
        yield f"{heads} heads cannot share {shared} key heads"
    experts, used = numbers.get("expert_count", 0), numbers.get("expert_used_count")
    if used is not None and (used > experts > 0 or (experts > 1 and not used)):
        yield f"it uses {used} of {experts} experts"
    embedding, width = gguf.tensors.get(EMBEDDING), numbers.get("embedding_length")
    # Some architectures embed in fewer dimensions, and project. All of them norm at the full width.
    norm = gguf.tensors.get("blk.0.attn_norm.weight")
    if embedding and norm and width and width not in (embedding.shape[0], norm.shape[0]):
        yield f"embedding_length is {width}, and the embedding's rows have {embedding.shape[0]} weights"
