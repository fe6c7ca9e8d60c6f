"""Estimates each variant's size from the source's tensor shapes."""

import math
import re
from typing import Literal

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from quantship.frozen import Frozen
from quantship.manifest.model import Skipped
from quantship.plan.request import Request
from quantship.source.source import Source
from quantship.source.tensors import Shapes, read_shapes
from quantship.variant.gguf.types import QuantType, pinned_types
from quantship.variant.names import BASELINE

_OUTPUT = re.compile(r"(^|\.)(lm_head|embed_out|output)\.weight$")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embeddings|embed_in|wte|word_embeddings|tok_embeddings)\.weight$")
_KEPT_IN_F32 = re.compile(r"(^|\.)(wpe|gate|router|conv1d)\.weight$")
_NOT_THE_LANGUAGE_MODEL = re.compile(r"vision|visual|audio|connector|projector")
_METADATA_BYTES_PER_TOKEN = 36
_Q8_BITS = 8.5


class PlannedVariant(Frozen):
    name: str
    size_bytes: int | None
    """None for a type that only a fork has."""
    bits_per_weight: float | None


class Plan(Frozen):
    schema_version: Literal[1] = 1
    source: str
    parameters: int
    parameters_are_exact: bool
    source_bytes: int
    baseline_bytes: int
    disk_bytes: int
    variants: tuple[PlannedVariant, ...]
    skipped: tuple[Skipped, ...]


def make_plan(request: Request) -> Plan:
    source = request.source
    exact_shapes = read_shapes(source)
    shapes = exact_shapes or _shapes_from_file_size(source)
    baseline = _estimate(BASELINE, shapes, request)
    variants = [_estimate(name, shapes, request) for name in request.variants.names]
    sizes = [variant.size_bytes or 0 for variant in {baseline, *variants}]
    # A split file is kept whole too.
    split_bytes = sum(
        size for variant in variants if (size := variant.size_bytes or 0) > request.recipe.gguf.split_above_gb * 1e9
    )
    source_bytes = sum(source.files.values())
    return Plan(
        source=source.pinned,
        parameters=sum(map(math.prod, shapes.values())),
        parameters_are_exact=exact_shapes is not None,
        source_bytes=source_bytes,
        baseline_bytes=baseline.size_bytes or 0,
        disk_bytes=sum(sizes) + split_bytes + (0 if source.is_local else source_bytes),
        variants=tuple(variants),
        skipped=request.variants.skipped,
    )


def _shapes_from_file_size(source: Source) -> Shapes:
    dtype = source.text_config.get("dtype") or source.text_config.get("torch_dtype") or "float32"
    parameters = sum(source.files[name] for name in source.weights) // (2 if "16" in str(dtype) else 4)
    return {"weights": (parameters // 256, 256)}


def _estimate(name: str, shapes: Shapes, request: Request) -> PlannedVariant:
    kind, source, output_type = pinned_types().get(name), request.source, request.recipe.gguf.output_type
    if kind is None:
        return PlannedVariant(name=name, size_bytes=None, bits_per_weight=None)
    if output_type and name != BASELINE:
        block_weights, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[output_type]]
        kind = kind.model_copy(update={"output": 8 * block_bytes / block_weights})
    shapes = {tensor: shape for tensor, shape in shapes.items() if not _NOT_THE_LANGUAGE_MODEL.search(tensor)} or shapes
    output = _OUTPUT if any(map(_OUTPUT.search, shapes)) else _EMBEDDING
    bits = sum(math.prod(shape) * _bits(kind, tensor, shape, output) for tensor, shape in shapes.items())
    metadata_bytes = _METADATA_BYTES_PER_TOKEN * int(source.text_config.get("vocab_size") or 0)
    return PlannedVariant(
        name=name,
        size_bytes=round(bits / 8) + metadata_bytes,
        bits_per_weight=round(bits / sum(map(math.prod, shapes.values())), 2),
    )


def _bits(kind: QuantType, tensor: str, shape: tuple[int, ...], output: re.Pattern[str]) -> float:
    if len(shape) < 2 or _KEPT_IN_F32.search(tensor):
        return 32
    is_narrow = shape[-1] % 256 != 0
    if output.search(tensor):
        return max(kind.output, _Q8_BITS) if is_narrow else kind.output
    if kind.experts and ".experts." in tensor:
        return kind.experts
    return kind.narrow if is_narrow else kind.bits
