"""Estimates a GGUF's size, and the time and disk that making it takes, from the shapes of its source's tensors."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from quantship.api.estimates import Cost, FileSize, Forecast
from quantship.core.errors import InputError
from quantship.core.machine import Machine
from quantship.formats.gguf.control import count_imatrix_tokens, has_coarse_output, has_standard_imatrix
from quantship.formats.gguf.quantized_source import converts_from_copy
from quantship.formats.gguf.toolchain_build import choose_backend
from quantship.formats.gguf.tune.choices import bits_of, list_types_for_width
from quantship.formats.gguf.tune.goal import Bits, Fit, Size, Stock, make_unreachable_error, parse_goal
from quantship.formats.gguf.tune.text import count_generated_tokens
from quantship.formats.tensor_names import experts_of, is_linear
from quantship.formats.tuning.sensitivity import PASSES, WIDEST_BLOCK, count_hessian_values
from quantship.memory.layout import layout_of_size
from quantship.recipe.model import Recipe
from quantship.recipe.variants import BASELINE, TUNED, QuantType, is_tuned_gguf, pinned_types
from quantship.source.dequantize import WEIGHTS_PER_S
from quantship.source.quantized import MXFP4_BITS, detect_scheme
from quantship.source.source import Source, experts_per_layer, experts_per_token
from quantship.source.tensors import (
    EMBEDDING,
    NOT_THE_LANGUAGE_MODEL,
    OUTPUT,
    Shapes,
    mask_suffixes,
    select_language_model,
)

_KEPT_IN_F32 = re.compile(r"(^|\.)(wpe|gate|router|conv1d)\.weight$|_bias$")
_METADATA_BYTES_PER_TOKEN = 36
_Q8_BITS = 8.5
# The header's size is uncertain by this share. Refuse only goals that are surely too small; suggest only safe ones.
_HEADER_UNCERTAINTY = 0.75
_CONVERT_WEIGHTS_PER_S = 70e6
# Rows that are no multiple of 256 take simpler types, which need less search.
_QUANTIZE_WEIGHTS_PER_CORE_S, _QUANTIZE_NARROW_WEIGHTS_PER_CORE_S = 5e6, 20e6
_SAMPLING_SLOWDOWN = 1.5  # a token that is sampled in a batch, relative to one of a prompt
_ROUND_WEIGHTS_PER_CORE_S = 3e6
_LOGITS_BYTES_PER_POSITION = 1470
_SOURCE_POSITIONS = 510  # scored in transformers


def estimate_metadata_bytes(source: Source) -> int:
    return _METADATA_BYTES_PER_TOKEN * int(source.text_config.get("vocab_size") or 0)


def estimate_size(variant: str, source: Source, shapes: Shapes, recipe: Recipe) -> FileSize | None:
    """Estimate a GGUF's size. Return None for a fork's own type, or if only tuning can tell the size."""
    shapes, bits = select_language_model(shapes), None
    if is_tuned_gguf(variant):
        bits = estimate_tuned_bits(variant, source, shapes, recipe)
    elif kind := pinned_types().get(variant):
        if variant == BASELINE and detect_scheme(source) == "MXFP4":  # the converter keeps these experts as they are
            kind = kind.model_copy(update={"experts": MXFP4_BITS})
        bits = estimate_stock_bits(kind, shapes, None if variant == BASELINE else recipe.gguf.output_type)
    if bits is None:
        return None
    return FileSize.from_bits(bits, shapes, estimate_metadata_bytes(source))


def estimate_stock_bits(kind: QuantType, shapes: Shapes, output_type: str | None) -> float:
    """Estimate the total bits of all tensors in a standard llama.cpp type."""
    kind = kind.model_copy(update={"output": bits_of(output_type)}) if output_type else kind
    output = _find_output_pattern(shapes)

    def bits(tensor: str, shape: tuple[int, ...]) -> float:
        is_narrow = shape[-1] % 256 != 0
        if output.search(tensor):
            return max(kind.output, _Q8_BITS) if is_narrow else kind.output
        if kind.experts and experts_of(tensor):
            return kind.experts
        return kind.narrow if is_narrow else kind.bits

    return _sum_bits(shapes, bits)


def _estimate_min_tuned_bits(shapes: Shapes, output_type: str | None) -> float:
    """Estimate the total bits of all tensors in the smallest possible tuned file."""
    output = _find_output_pattern(shapes)

    def bits(tensor: str, shape: tuple[int, ...]) -> float:
        floor = bits_of(output_type) if output_type and output.search(tensor) else 0
        return next((each for each in map(bits_of, list_types_for_width(shape[-1])) if each >= floor), floor)

    return _sum_bits(shapes, bits)


def _find_output_pattern(shapes: Shapes) -> re.Pattern[str]:
    return OUTPUT if any(map(OUTPUT.search, shapes)) else EMBEDDING


def _sum_bits(shapes: Shapes, bits_per_weight: Callable[[str, tuple[int, ...]], float]) -> float:
    total: float = 0
    for name, shape in shapes.items():
        stays_f32 = len(shape) < 2 or _KEPT_IN_F32.search(name)
        total += math.prod(shape) * (32 if stays_f32 else bits_per_weight(name, shape))
    return total


def estimate_tuned_bits(variant: str, source: Source, shapes: Shapes, recipe: Recipe) -> float | None:
    """Estimate a tuned file's total bits. None if only tuning can tell. Raises InputError for an unreachable goal."""
    goal, shapes, header = parse_goal(variant), select_language_model(shapes), estimate_metadata_bytes(source)
    weights, least = sum(map(math.prod, shapes.values())), _estimate_min_tuned_bits(shapes, recipe.gguf.output_type)
    bits, uncertainty = None, 0.0
    if isinstance(goal, Stock) and (kind := pinned_types().get(goal.name)):
        bits = estimate_stock_bits(kind, shapes, recipe.gguf.output_type)
    elif isinstance(goal, Size):
        bits, uncertainty = 8 * (goal.bytes - header), 8 * _HEADER_UNCERTAINTY * header
    elif isinstance(goal, Bits):
        bits = goal.per_weight * weights
    elif isinstance(goal, Fit):
        bits = _find_max_bits_that_fit(variant, goal, source, 16 * weights)
    if source.config.get("quantization_config"):  # packed tensors have other shapes, and may stay quantized
        return None
    if bits is not None and bits + uncertainty < least:
        least_bytes = round(least / 8 + (1 + _HEADER_UNCERTAINTY) * header)
        raise make_unreachable_error(variant, source.name, least_bytes, least / weights)
    return None if bits is None else min(max(bits, least), 16 * weights)


def _find_max_bits_that_fit(variant: str, goal: Fit, source: Source, most_bits: int) -> float | None:
    if source.context_tokens and goal.context_tokens > source.context_tokens:
        cause = f"The context in {variant} exceeds the {source.context_tokens:,} tokens that {source.name} supports."
        raise InputError(cause, f"End the variant's name with @{source.context_tokens} or less.")
    if not (whole := layout_of_size(source, most_bits // 8)):
        return None

    def is_too_large(thousandths: int) -> bool:
        layers = (replace(layer, weights_bytes=layer.weights_bytes * thousandths // 1000) for layer in whole.layers)
        return not goal.holds(replace(whole, layers=tuple(layers)))

    # An untied embedding stays in host memory.
    config = source.text_config
    on_host = 0 if config.get("tie_word_embeddings", True) else whole.vocabulary * whole.width
    gpu_share = max(0.5, 1 - 16 * on_host / most_bits)
    return most_bits * bisect_left(range(1, 1001), True, key=is_too_large) / 1000 / gpu_share


def predict_backend(recipe: Recipe, machine: Machine) -> str:
    """Return the backend that llama.cpp will compute on, without building it."""
    if recipe.llama_cpp.gpu_layers == 0:
        return "cpu"
    return choose_backend(machine, recipe.llama_cpp.cmake_args)


def estimate_cost(variant: str, forecast: Forecast) -> Cost:
    split_bytes = estimate_split_bytes(variant, forecast)
    if variant == BASELINE:
        source, projector = forecast.source, _estimate_projector_bytes(forecast)
        # The converter reads a copy of a checkpoint that has attention masks among its tensors.
        copy_bytes = source.weight_bytes if mask_suffixes(source) else 0
        seconds = {"convert": estimate_conversion_seconds(forecast)}
        return Cost(seconds, peak_bytes=projector + copy_bytes, kept_bytes=projector + split_bytes)
    quantize_seconds = _estimate_quantize_seconds(forecast)
    scoring_seconds = _estimate_prefill_seconds(forecast, variant, forecast.recipe.evaluation.positions)
    control = Cost()
    # Any other file is its own control.
    if is_tuned_gguf(variant) or _needs_control_imatrix(forecast.recipe) or has_coarse_output(forecast.recipe):
        control = estimate_control_cost(variant, forecast)
    seconds, control_bytes = {"quantize": quantize_seconds, **control.seconds}, control.peak_bytes
    if not is_tuned_gguf(variant):
        return Cost(seconds, peak_bytes=control_bytes + split_bytes, kept_bytes=split_bytes)

    tune_seconds, stock_bytes = forecast.tool_start_seconds + 2 * scoring_seconds, 0  # both files, on unlike text
    if forecast.recipe.tuning.rounding:
        tune_seconds += forecast.parameters / (_ROUND_WEIGHTS_PER_CORE_S * forecast.machine_pace)
    # A tuned file is compared with a stock file of its size, which is made for this unless the release still has it.
    if forecast.low_disk or variant.removeprefix(TUNED) not in forecast.variants:
        tune_seconds += quantize_seconds + scoring_seconds
        stock_bytes = forecast.sizes[variant]
    kept_bytes = split_bytes + stock_bytes
    return Cost({"tune": tune_seconds, **seconds}, peak_bytes=control_bytes + kept_bytes, kept_bytes=kept_bytes)


def estimate_control_cost(variant: str, forecast: Forecast) -> Cost:
    """Estimate a control that is quantized for one GGUF, scored and deleted."""
    if forecast.recipe.gate.depth == "static" or variant not in forecast.variants:
        return Cost()
    scoring_seconds = _estimate_prefill_seconds(forecast, variant, forecast.recipe.evaluation.positions)
    return Cost({"gate": _estimate_quantize_seconds(forecast) + scoring_seconds}, peak_bytes=forecast.sizes[variant])


def _needs_control_imatrix(recipe: Recipe) -> bool:
    return recipe.gate.depth != "static" and recipe.gguf.imatrix != "none" and not has_standard_imatrix(recipe)


def estimate_shared_cost(variants: Sequence[str], forecast: Forecast) -> Cost:
    """Estimate the importance matrix, the sensitivity measurement and the baseline's stored logits."""
    recipe, seconds, imatrix_bytes = forecast.recipe, {}, 0
    if variants and recipe.gguf.imatrix == "compute":
        seconds["imatrix"] = _estimate_prefill_seconds(forecast, recipe.gate.reference, recipe.calibration.tokens)
        # One F32 for each input of each linear layer, and of each expert.
        linear = (shape for tensor, shape in select_language_model(forecast.shapes).items() if is_linear(tensor, shape))
        imatrix_bytes = 4 * sum(math.prod(shape) // shape[-2] for shape in linear)
    if variants and _needs_control_imatrix(recipe):
        reading = _estimate_prefill_seconds(forecast, recipe.gate.reference, count_imatrix_tokens(forecast.source))
        seconds["imatrix"] = seconds.get("imatrix", 0) + forecast.tool_start_seconds + reading
    if any(map(is_tuned_gguf, variants)):
        generated = _count_generated_tokens(forecast)
        tokens = (recipe.calibration.tokens + generated) * PASSES
        seconds["tune"] = forecast.tool_start_seconds + tokens * forecast.estimate_speed(BASELINE).prefill_seconds
        seconds["tune"] += _SAMPLING_SLOWDOWN * _estimate_prefill_seconds(forecast, recipe.gate.reference, generated)
    copy = estimate_dequantizing_cost(forecast) if baseline_needs_dequantizing(forecast) else Cost()
    return Cost(
        {**copy.seconds, **seconds},
        kept_bytes=copy.kept_bytes
        + imatrix_bytes
        + _estimate_logits_bytes(forecast)
        + _estimate_hessians_bytes(forecast),
        released_bytes=imatrix_bytes + _estimate_projector_bytes(forecast),
    )


def _count_generated_tokens(forecast: Forecast) -> int:
    widths = (shape[-1] for shape in select_language_model(forecast.shapes).values() if len(shape) > 1)
    return count_generated_tokens(forecast.recipe, widths, forecast.recipe.calibration.tokens)


def baseline_needs_dequantizing(forecast: Forecast) -> bool:
    """Whether the converter, tuning or the comparison with transformers would read a quantized source's BF16 copy."""
    recipe = forecast.recipe
    is_compared = recipe.gate.transformers and recipe.gate.reaches("standard")
    return forecast.converts_source and (is_compared or recipe.may_tune or converts_from_copy(forecast.source))


def estimate_dequantizing_cost(forecast: Forecast) -> Cost:
    if not detect_scheme(forecast.source):
        return Cost()
    seconds = forecast.parameters / (WEIGHTS_PER_S * forecast.cpu.pace)
    return Cost({"convert": seconds}, kept_bytes=2 * forecast.parameters)


def estimate_conversion_seconds(forecast: Forecast) -> float:
    return forecast.tool_start_seconds + forecast.parameters / (_CONVERT_WEIGHTS_PER_S * forecast.cpu.pace)


def estimate_split_bytes(variant: str, forecast: Forecast) -> int:
    """Return the extra disk for a file that is released in parts, since the whole file is kept too."""
    size = forecast.sizes[variant]
    is_split = variant in forecast.variants and size > forecast.recipe.gguf.split_above_gb * 1e9
    return size if is_split else 0


def _estimate_quantize_seconds(forecast: Forecast) -> float:
    core_seconds = sum(
        math.prod(shape) / (_QUANTIZE_NARROW_WEIGHTS_PER_CORE_S if shape[-1] % 256 else _QUANTIZE_WEIGHTS_PER_CORE_S)
        for shape in select_language_model(forecast.shapes).values()
        if shape
    )
    return core_seconds / forecast.machine_pace


def _estimate_prefill_seconds(forecast: Forecast, file: str, tokens: int) -> float:
    return tokens * forecast.estimate_speed(file, predict_backend(forecast.recipe, forecast.machine)).prefill_seconds


def _estimate_projector_bytes(forecast: Forecast) -> int:
    if not (forecast.source.has_vision and forecast.recipe.gguf.projector):
        return 0
    return 2 * sum(math.prod(shape) for name, shape in forecast.shapes.items() if NOT_THE_LANGUAGE_MODEL.search(name))


def _estimate_hessians_bytes(forecast: Forecast) -> int:
    if not (forecast.recipe.may_tune and forecast.recipe.tuning.rounding):
        return 0
    shapes = select_language_model(forecast.shapes).items()
    widths = (shape[1] for name, shape in shapes if len(shape) == 2 and not experts_of(name))
    # An expert keeps its inputs, up to as many as it has rows.
    config = forecast.source.text_config
    tokens = forecast.recipe.calibration.tokens + _count_generated_tokens(forecast)
    tokens = tokens * (experts_per_token(config) or 1) // (experts_per_layer(config) or 1)
    experts = (shape for name, shape in shapes if len(shape) > 1 and experts_of(name))
    samples = sum(math.prod(shape) // shape[-2] * min(shape[-2], tokens) for shape in experts)
    return 2 * (count_hessian_values(widths, WIDEST_BLOCK) + samples)


def _estimate_logits_bytes(forecast: Forecast) -> int:
    recipe = forecast.recipe
    if recipe.gate.depth == "static" or not forecast.converts_source:
        return 0
    positions = recipe.evaluation.positions
    if recipe.gate.transformers and recipe.gate.reaches("standard"):
        positions += _SOURCE_POSITIONS
    if recipe.llama_cpp.is_fork:
        # A fork is scored by its llama-perplexity, which stores 16 bits for every token of the vocabulary.
        return positions * 2 * int(forecast.source.text_config.get("vocab_size") or 0)
    return positions * _LOGITS_BYTES_PER_POSITION
