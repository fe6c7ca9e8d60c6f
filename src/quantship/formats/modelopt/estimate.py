"""Estimates an NVFP4 or FP8 export before it is made: its size, its time and disk use, and its memory in vLLM."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from quantship.api.estimates import Cost, FileSize, Forecast, count_parameters
from quantship.api.fit import SizedModel
from quantship.core.errors import InputError
from quantship.formats.gguf.estimate import (
    baseline_needs_dequantizing,
    estimate_control_cost,
    estimate_conversion_seconds,
    estimate_dequantizing_cost,
    estimate_metadata_bytes,
    estimate_split_bytes,
)
from quantship.formats.modelopt import calibration_text
from quantship.formats.modelopt.assemble import SHARD_BYTES
from quantship.formats.modelopt.export import SCALES
from quantship.formats.modelopt.layers import choose_layers, count_kept_bits
from quantship.formats.modelopt.shared_mlp import has_fused_mlps
from quantship.formats.modelopt.tuned import count_goal_bytes, list_choices
from quantship.formats.tensor_names import is_embedding, is_output, is_tower
from quantship.formats.tuning.sensitivity import PASSES
from quantship.memory.layout import Layout, layout_from_config
from quantship.recipe.model import ModelOptSettings, Recipe
from quantship.recipe.variants import BASELINE, CHECKPOINT_VARIANTS, FP8, FP8_GGUF, NVFP4, is_tuned_nvfp4, remove_tuning
from quantship.source.quantized import dequantize_entries, detect_scheme
from quantship.source.safetensors_file import BLOCK_WEIGHTS, NVFP4_BITS
from quantship.source.source import Source
from quantship.source.tensors import Entries, Entry, Shapes, select_language_model, shapes_of

_EXPORT_WEIGHTS_PER_S = 15e6  # ModelOpt's packing, and the audit
_ROUND_WEIGHTS_PER_S = 10e6
_HESSIANS_SLOWDOWN = 1.3
_EXPORT_GPU_SPEED_UP = 10
_CALIBRATION_SLOWDOWN = 1.3  # torch's prefill, relative to llama.cpp's
_READ_BYTES_PER_S = 1e9  # a layer's way from the disk to the device
_SAMPLING_STEP_SECONDS = 0.1  # transformers' overhead
_BUILT_IN_TOKENS = 25_000
_CONTROL_TOKENS = 1024
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
_MTP = re.compile(r"(^|\.)(mtp|nextn)")


def estimate_size(file: str, source: Source, shapes: Shapes, recipe: Recipe) -> FileSize:
    if is_tuned_nvfp4(variant := file.removesuffix("_GGUF")):
        return _estimate_tuned_size(variant, source, shapes, recipe, is_repack=file != variant)
    quantized = choose_layers(variant, source, shapes, recipe.modelopt).tensors
    if file in CHECKPOINT_VARIANTS:
        kept_bits = count_kept_bits(source)
        other_bytes = sum(size for name, size in source.files.items() if name not in source.weights)
    else:
        shapes, kept_bits, other_bytes = select_language_model(shapes), 16, estimate_metadata_bytes(source)
    quantized_bits = {FP8: 8, FP8_GGUF: 16}.get(file, NVFP4_BITS)
    bits = sum(
        math.prod(shape) * (quantized_bits if name in quantized else kept_bits) for name, shape in shapes.items()
    )
    size = FileSize.from_bits(bits, shapes, other_bytes)
    if quantized_bits != NVFP4_BITS:
        return size
    share = sum(math.prod(shape) for name, shape in shapes.items() if name in quantized) / count_parameters(shapes)
    return size._replace(type_shares={NVFP4: share, BASELINE: 1 - share})


def _estimate_tuned_size(variant: str, source: Source, shapes: Shapes, recipe: Recipe, *, is_repack: bool) -> FileSize:
    choices = list_choices(variant, source, shapes, recipe.modelopt)
    size = count_goal_bytes(variant, source.name, choices)
    if not is_repack:
        return FileSize.from_bits(8 * size, shapes, choices.other_bytes)
    # The repack holds FP8 layers in BF16. Assume that all bytes beyond the smallest layout's were spent on those.
    least = choices.count_total(lambda group: group.options[0])
    size = min(least + (size - least) * (16 - NVFP4_BITS) / (8 - NVFP4_BITS), 2 * choices.weights)
    return FileSize.from_bits(8 * size, shapes, estimate_metadata_bytes(source))


def estimate_cost(file: str, forecast: Forecast) -> Cost:
    if file.endswith("_GGUF"):
        control, split_bytes = estimate_control_cost(file, forecast), estimate_split_bytes(file, forecast)
        seconds_by_stage = {"convert": estimate_conversion_seconds(forecast), **control.seconds}
        # The converter writes NVFP4 to a temporary file first.
        copy_bytes = forecast.sizes[file] * ((file != FP8_GGUF) + has_fused_mlps(forecast.source.text_config))
        return Cost(
            seconds_by_stage, peak_bytes=max(control.peak_bytes, copy_bytes) + split_bytes, kept_bytes=split_bytes
        )
    calibration_seconds = forecast.recipe.calibration.tokens * _estimate_token_seconds(forecast)
    export_seconds = forecast.parameters / (_EXPORT_WEIGHTS_PER_S * forecast.cpu.pace)
    if _is_compensated(file, forecast.recipe):
        calibration_seconds *= _HESSIANS_SLOWDOWN
        export_seconds += forecast.parameters / (_ROUND_WEIGHTS_PER_S * forecast.cpu.pace)
    if forecast.machine.gpus:
        export_seconds /= _EXPORT_GPU_SPEED_UP
    seconds = forecast.tool_start_seconds + calibration_seconds + export_seconds
    seconds += calibration_text.count_loaded_bytes(forecast.source) / _READ_BYTES_PER_S
    seconds += _estimate_extension_seconds(file, forecast)
    # The packed layers are copied into shards, and deleted after each shard.
    copy_bytes = min(forecast.sizes[file], SHARD_BYTES)
    return Cost({"modelopt": seconds, "gate": _estimate_emulation_seconds(file, forecast)}, peak_bytes=copy_bytes)


def _is_compensated(variant: str, recipe: Recipe) -> bool:
    return recipe.tuning.rounding if is_tuned_nvfp4(variant) else variant == NVFP4 and recipe.modelopt.method == "gptq"


def _estimate_token_seconds(forecast: Forecast) -> float:
    """Estimate the time of one calibration token. Every layer runs on the GPU, even if the model does not fit."""
    fitting = replace(forecast, sizes={BASELINE: 1})
    return _CALIBRATION_SLOWDOWN * fitting.estimate_speed(BASELINE).prefill_seconds


def _estimate_extension_seconds(variant: str, forecast: Forecast) -> float:
    """Estimate the work on a longer calibration text, for a model that needs all the text that it may write."""
    source, recipe, usual = forecast.source, forecast.recipe, forecast.recipe.calibration.tokens
    names = [*CHECKPOINT_VARIANTS, *filter(is_tuned_nvfp4, forecast.variants)]
    extending = [name for name in names if calibration_text.may_extend(name, source, recipe, usual)]
    if variant not in extending:
        return 0
    writing, speed = calibration_text.plan_writing(source, recipe, forecast.machine), forecast.estimate_speed(BASELINE)
    given = writing.most_tokens if recipe.calibration.file or recipe.calibration.dataset else _BUILT_IN_TOKENS
    tokens = max(usual, min(writing.most_tokens, given + writing.tokens))
    seconds = (tokens - usual) * _estimate_token_seconds(forecast)
    # The variants share the text, so the first of them counts its making.
    if variant != next(name for name in extending if name in forecast.sizes):
        return seconds
    written = max(0, tokens - given)
    batches = math.ceil(written * writing.batches / max(1, writing.tokens))
    # A batch uses nearly all experts, so each step of sampling reads the whole model.
    step_seconds = speed.decode_seconds * forecast.parameters / forecast.active_parameters + _SAMPLING_STEP_SECONDS
    if forecast.machine.gpus or forecast.sizes[BASELINE] > forecast.machine.memory_bytes:
        streamed_bytes = calibration_text.count_streamed_bytes(source, forecast.machine)
        step_seconds = streamed_bytes / _READ_BYTES_PER_S or step_seconds
    passes = 1 + math.ceil(math.log2(min(given, tokens) / usual + 1)) + batches
    seconds += forecast.tool_start_seconds + (tokens + written) * _estimate_token_seconds(forecast)
    seconds += passes * calibration_text.count_loaded_bytes(source) / _READ_BYTES_PER_S
    return seconds + batches * writing.new_tokens * step_seconds


def estimate_shared_cost(variants: Sequence[str], forecast: Forecast) -> Cost:
    """Estimate the layers' sensitivity, and the BF16 copy of a quantized source unless the baseline has counted it."""
    if not variants:
        return Cost()
    cost = Cost() if baseline_needs_dequantizing(forecast) else estimate_dequantizing_cost(forecast)
    if not any(map(is_tuned_nvfp4, forecast.variants)):
        return cost
    tokens = PASSES * forecast.recipe.calibration.tokens
    seconds = forecast.tool_start_seconds + tokens * _estimate_token_seconds(forecast)
    return replace(cost, seconds={**cost.seconds, "tune": seconds})


def _estimate_emulation_seconds(variant: str, forecast: Forecast) -> float:
    gate = forecast.recipe.gate
    if variant not in forecast.variants or gate.depth == "static" or not gate.transformers:
        return 0
    evaluation = forecast.recipe.evaluation
    # Without llama.cpp's reference, the source reads the text first.
    passes = 1 if forecast.converts_source and not forecast.recipe.llama_cpp.is_fork else 2
    tokens = passes * (1 if evaluation.scored == "all" else 2) * evaluation.positions + _CONTROL_TOKENS
    prefill_seconds = _CALIBRATION_SLOWDOWN * tokens * forecast.estimate_speed(BASELINE).prefill_seconds
    return forecast.tool_start_seconds + prefill_seconds


def detect_quantization(source: Source, entries: Entries) -> str | None:
    """Name the checkpoint's quantization, or return None if it is unquantized."""
    if any(name.endswith(".weight_scale_2") for name in entries):
        return NVFP4
    if any(entry.dtype == "F8_E4M3" and name.endswith(".weight") for name, entry in entries.items()):
        return FP8
    declared = source.config.get("quantization_config")
    return str(declared.get("quant_method", "quantized")).upper() if isinstance(declared, dict) and declared else None


def size_checkpoint(variant: str, source: Source, entries: Entries, settings: ModelOptSettings) -> SizedModel:
    """Compute the memory layout of a checkpoint, or predict the layout that it would have as `variant`."""
    own = detect_quantization(source, entries)
    is_nvfp4 = remove_tuning(variant) == NVFP4
    if is_nvfp4 and own == detect_scheme(source) == FP8:
        own, entries = None, dequantize_entries(source, entries)
    if own and variant != own:
        raise InputError(
            f"{source.name} is already quantized, to {own}.", "Leave --quant out, or pass the unquantized model."
        )
    has_fp8_cache = any(name.endswith(".k_scale") for name in entries)
    if not own and variant != BASELINE:
        entries = _predict_export_tensors(source, entries, variant, settings)
        has_fp8_cache = settings.kv_cache == "fp8"
    if not (layout := layout_from_config(source)):
        raise InputError(
            f"The config.json of {source.name} does not give the numbers of layers and heads under the usual keys.",
            "Pass a GGUF type as --quant: its estimate does not need those keys.",
        )
    layout = _add_weights(layout, source, entries)
    return SizedModel(source.name, variant, layout, has_fp8_cache, BLOCK_WEIGHTS if is_nvfp4 else 1)


def _predict_export_tensors(source: Source, entries: Entries, variant: str, settings: ModelOptSettings) -> Entries:
    """Predict the tensors of the NVFP4 or FP8 export. Each size includes the tensor's scales."""
    shapes, bits = shapes_of(entries), 8 if variant == FP8 else NVFP4_BITS
    predicted = dict(entries)
    if is_tuned_nvfp4(variant):
        # The layout is not known yet, so its bytes are spread evenly over the layers that take part.
        choices = list_choices(variant, source, shapes, settings)
        size = count_goal_bytes(variant, source.name, choices) - choices.fixed_bytes
        weight_bytes = size / sum(group.weights for group in choices.groups)
        for name in (name for group in choices.groups for name in group.tensors):
            predicted[name] = Entry(NVFP4, shapes[name], round(math.prod(shapes[name]) * weight_bytes))
        return predicted
    for name in choose_layers(variant, source, shapes, settings).tensors:
        predicted[name] = Entry(variant, shapes[name], round(math.prod(shapes[name]) * bits / 8))
    return predicted


def _add_weights(layout: Layout, source: Source, entries: Entries) -> Layout:
    """Fill in the sizes of the weights, as vLLM loads them."""
    is_tied = source.text_config.get("tie_word_embeddings") or not any(map(is_output, entries))
    blocks: Counter[int] = Counter()
    inputs = outputs = embeddings = parameters = 0
    for name, entry in entries.items():
        index = int(match[1]) if (match := _LAYER.search(name)) else None
        in_tower = is_tower(name, {})
        # An MTP head is loaded only for speculative decoding. Some models store it as one more layer.
        if _MTP.search(name) or (not in_tower and (index or 0) >= len(layout.layers)) or (is_tied and is_output(name)):
            continue
        size = entry.size_bytes // 2 if entry.dtype == "F32" else entry.size_bytes  # vLLM loads it in 16 bits
        if name.rpartition(".")[2] not in SCALES:
            parameters += math.prod(entry.shape) * (2 if entry.dtype == "U8" and name.endswith(".weight") else 1)
        if index is not None and not in_tower:
            blocks[index] += size
        elif in_tower or is_embedding(name):
            inputs += size
            embeddings = embeddings if in_tower else max(embeddings, size)
        else:
            outputs += size
    layers = tuple(replace(layer, weights_bytes=blocks[index]) for index, layer in enumerate(layout.layers))
    tied = embeddings if is_tied else 0
    return replace(
        layout, layers=layers, parameters=parameters, input_bytes=inputs, output_bytes=outputs, tied_bytes=tied
    )
