"""Describes what vLLM reads from a checkpoint in each decode step."""

from dataclasses import replace

from quantship.core.errors import InputError
from quantship.engines.vllm.command import open_weights
from quantship.formats.modelopt.estimate import detect_quantization, size_checkpoint
from quantship.formats.modelopt.export import Export
from quantship.formats.tensor_names import experts_of, is_tower
from quantship.recipe.model import ModelOptSettings
from quantship.recipe.profile import Profile
from quantship.recipe.variants import BASELINE
from quantship.serving.decode_reads import DecodeReads
from quantship.source.checkpoint import Checkpoint
from quantship.source.source import experts_per_layer
from quantship.source.tensors import read_entries


def count_decode_reads(weights: Export | Checkpoint, started: Profile) -> DecodeReads | None:
    """`started` has the flags that the server runs with. Return None where they leave the reads unknown."""
    source = open_weights(weights)
    entries = read_entries(source) or {}
    variant = detect_quantization(source, entries) or BASELINE
    try:
        model = size_checkpoint(variant, source, entries, ModelOptSettings())
    except InputError:
        return None
    config, (tensor, pipeline, data) = source.text_config, started.parallel_sizes()
    experts = experts_per_layer(config)
    cache = started.value_of("--kv-cache-dtype") or "auto"
    is_fp8 = cache.startswith("fp8") or (cache == "auto" and model.has_fp8_cache)
    if not (is_fp8 or cache in ("auto", "float16", "bfloat16")):
        return None
    # With data parallelism, vLLM spreads the experts over the replicas too.
    if (experts and data > 1) or started.value_of("--dtype") in ("float", "float32"):
        return None
    if variant == BASELINE and started.value_of("--quantization", "-q"):
        return None
    expert_bytes = sum(
        entry.size_bytes // 2 if entry.dtype == "F32" else entry.size_bytes  # as in the layout
        for name, entry in entries.items()
        if experts_of(name) and not is_tower(name, config)
    )
    is_routed = any(part.experts_used for layer in model.layout.layers for part in layer.feed_forwards)
    if experts and not (expert_bytes and is_routed):
        return None
    reads = DecodeReads(model.layout, expert_bytes=expert_bytes, experts=experts)
    cache_types = ("F8_E4M3", "F8_E4M3") if is_fp8 else reads.cache_types
    return replace(reads, cache_types=cache_types, tensor_parallel=tensor, batches=pipeline * data)
