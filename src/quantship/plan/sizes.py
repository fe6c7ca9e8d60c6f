"""Estimates each variant's size from the source's tensor shapes."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from quantship import progress
from quantship.errors import QuantshipError, UnsupportedError
from quantship.frozen import Frozen
from quantship.manifest.model import Skipped
from quantship.plan.disk import Estimates, peak_disk_bytes
from quantship.plan.hours import seconds_by_stage
from quantship.plan.request import Request
from quantship.source.source import Source, resolve_source
from quantship.source.tensors import Shapes, read_shapes
from quantship.target.machine import this_machine
from quantship.variant.gguf.types import QuantType, pinned_types
from quantship.variant.modelopt.formats import NVFP4_BITS
from quantship.variant.modelopt.layers import choose_layers
from quantship.variant.modelopt.names import is_linear, unit_of
from quantship.variant.names import BASELINE, FP8, MODELOPT_VARIANTS, NVFP4, NVFP4_GGUF

_OUTPUT = re.compile(r"(^|\.)(lm_head|embed_out|output)\.weight$")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embeddings|embed_in|wte|word_embeddings|tok_embeddings)\.weight$")
_KEPT_IN_F32 = re.compile(r"(^|\.)(wpe|gate|router|conv1d)\.weight$")
_NOT_THE_LANGUAGE_MODEL = re.compile(r"vision|visual|audio|connector|projector")
_METADATA_BYTES_PER_TOKEN = 36
_Q8_BITS = 8.5
_FP8_GGUF = f"{FP8}_GGUF"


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
    """At its peak, in an empty home."""
    low_disk: bool
    low_disk_bytes: int
    """What `disk_bytes` is in low-disk mode."""
    hours: float
    hours_by_stage: dict[str, float]
    variants: tuple[PlannedVariant, ...]
    skipped: tuple[Skipped, ...]


def make_plan(request: Request, *, low_disk: bool = False) -> Plan:
    source, low_disk = request.source, low_disk or request.recipe.resources.low_disk
    exact_shapes = read_shapes(source)
    shapes = exact_shapes or _shapes_from_file_size(source)
    selection = request.variants.without({name: _refusal(name, shapes, request) for name in request.variants.names})
    request = replace(request, variants=selection)
    baseline = _estimate(BASELINE, shapes, request)
    variants = [_estimate(name, shapes, request) for name in selection.names]
    interim = [_estimate(name, shapes, request) for name in _made_on_the_way(selection.names, request)]
    # A fork's own type is taken for one of middling size.
    unknown_bytes = _estimate("Q4_K_M", shapes, request).size_bytes or 0
    others = (shape for tensor, shape in shapes.items() if _NOT_THE_LANGUAGE_MODEL.search(tensor))
    estimates = Estimates(
        request=request,
        shapes=_language_model(shapes),
        sizes={variant.name: variant.size_bytes or unknown_bytes for variant in (baseline, *variants, *interim)},
        projector_bytes=2 * sum(map(math.prod, others)) if source.has_vision and request.recipe.gguf.projector else 0,
        header_bytes=_metadata_bytes(source),
        drafts=tuple(_drafts(request)),
    )
    hours = {stage: seconds / 3600 for stage, seconds in seconds_by_stage(estimates, this_machine()).items()}
    return Plan(
        source=source.pinned,
        parameters=sum(map(math.prod, shapes.values())),
        parameters_are_exact=exact_shapes is not None,
        source_bytes=sum(source.files.values()),
        baseline_bytes=baseline.size_bytes or 0,
        disk_bytes=peak_disk_bytes(estimates, low_disk=low_disk),
        low_disk=low_disk,
        low_disk_bytes=peak_disk_bytes(estimates, low_disk=True),
        hours=round(sum(hours.values()), 4),
        hours_by_stage={stage: round(each, 4) for stage, each in hours.items() if each},
        variants=tuple(variants),
        skipped=selection.skipped,
    )


def _drafts(request: Request) -> Iterator[tuple[Source, int]]:
    for name in sorted(request.draft_names()):
        try:
            draft = resolve_source(name, request.recipe.source)
        except QuantshipError as error:
            progress.note(f"The draft {name} is left out of the plan. {error.cause}")
            continue
        weights = sum(map(math.prod, _shapes_from_file_size(draft).values()))
        yield draft, 2 * weights + _metadata_bytes(draft)


def _shapes_from_file_size(source: Source) -> Shapes:
    parameters = 8 * sum(source.files[name] for name in source.weights) // _source_bits(source)
    return {"weights": (parameters // 256, 256)}


def _source_bits(source: Source) -> int:
    dtype = source.text_config.get("dtype") or source.text_config.get("torch_dtype") or "float32"
    return 16 if "16" in str(dtype) else 32


def _refusal(name: str, shapes: Shapes, request: Request) -> UnsupportedError | None:
    try:
        _estimate(name, shapes, request)
    except UnsupportedError as error:
        return error
    return None


def _made_on_the_way(names: tuple[str, ...], request: Request) -> list[str]:
    """A repack needs its export, and an export is gated as a repack wherever llama.cpp is in use."""
    made = [NVFP4] if NVFP4_GGUF in names else []
    if request.engines.llama_cpp:
        made += [request.recipe.gate.reference]
        made += [f"{name}_GGUF" for name in (NVFP4, FP8) if name in names]
    return made


def _estimate(name: str, shapes: Shapes, request: Request) -> PlannedVariant:
    if name in (*MODELOPT_VARIANTS, _FP8_GGUF):
        return _estimate_export(name, shapes, request)
    kind, source, output_type = pinned_types().get(name), request.source, request.recipe.gguf.output_type
    if kind is None:
        return PlannedVariant(name=name, size_bytes=None, bits_per_weight=None)
    if output_type and name != BASELINE:
        block_weights, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[output_type]]
        kind = kind.model_copy(update={"output": 8 * block_bytes / block_weights})
    shapes = _language_model(shapes)
    output = _OUTPUT if any(map(_OUTPUT.search, shapes)) else _EMBEDDING
    bits = sum(math.prod(shape) * _bits(kind, tensor, shape, output) for tensor, shape in shapes.items())
    return _planned(name, bits, shapes, _metadata_bytes(source))


def _estimate_export(name: str, shapes: Shapes, request: Request) -> PlannedVariant:
    source = request.source
    units = choose_layers(name.removesuffix("_GGUF"), source, shapes, request.recipe.modelopt).units
    if name in (NVFP4, FP8):
        kept_bits = _source_bits(source)
        other_bytes = sum(size for file, size in source.files.items() if file not in source.weights)
    else:
        shapes, kept_bits, other_bytes = _language_model(shapes), 16, _metadata_bytes(source)
    quantized_bits = {FP8: 8, _FP8_GGUF: 16}.get(name, NVFP4_BITS)
    bits = sum(
        math.prod(shape) * (quantized_bits if is_linear(tensor, shape) and unit_of(tensor) in units else kept_bits)
        for tensor, shape in shapes.items()
    )
    return _planned(name, bits, shapes, other_bytes)


def _language_model(shapes: Shapes) -> Shapes:
    return {tensor: shape for tensor, shape in shapes.items() if not _NOT_THE_LANGUAGE_MODEL.search(tensor)} or shapes


def _metadata_bytes(source: Source) -> int:
    return _METADATA_BYTES_PER_TOKEN * int(source.text_config.get("vocab_size") or 0)


def _planned(name: str, bits: float, shapes: Shapes, other_bytes: int) -> PlannedVariant:
    return PlannedVariant(
        name=name,
        size_bytes=round(bits / 8) + other_bytes,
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
