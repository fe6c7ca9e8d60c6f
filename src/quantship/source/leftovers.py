"""Mends for what training leaves in a checkpoint: a wrapper's name on its tensors, and stale config keys."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from quantship.core.errors import InputError
from quantship.recipe.model import SourceSettings
from quantship.source.hub import NoRangesError
from quantship.source.samples import sample_tensors
from quantship.source.source import CONFIG, Mend, Source
from quantship.source.tensors import EMBEDDING, OUTPUT, Entries, select_language_model, shapes_of

# torch.compile, FSDP and activation checkpointing wrap any module. DistributedDataParallel wraps the whole model.
_WRAPPER = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_WHOLE_MODEL = re.compile(r"(?:_forward_module\.|module\.|base_model\.model\.)+")
_QUANTIZATION_KEYS = ("quantization_config", "quantization")
_PLAIN_TYPES = frozenset({"F64", "F32", "F16", "BF16", "BOOL", "I64"})
_QUANTIZER_STATE = re.compile(r"_scale(?:_inv|_2)?$|\.scales$|_zero_point$|_quantizer\.|\.absmax$")


def strip_wrapper_prefix(source: Source, entries: Entries, settings: SourceSettings) -> Mend | None:
    names = {name: _WRAPPER.sub("", name) for name in entries}
    prefixes = {match[0] if (match := _WHOLE_MODEL.match(name)) else "" for name in names.values()}
    if len(prefixes) == 1:
        (prefix,) = prefixes
        names = {old: new.removeprefix(prefix) for old, new in names.items()}
    changed = {old: new for old, new in names.items() if old != new}
    if not changed or len(set(names.values())) < len(names):
        return None
    old, new = min(changed.items())
    return Mend(f"Removed a training wrapper's name from {len(changed):,} tensors: {old} is {new}.", tensors=changed)


def rename_unpacked_experts(source: Source, entries: Entries, settings: SourceSettings) -> Mend | None:
    """transformers unpacks MXFP4 experts as it loads them, but saves them under the packed tensors' names."""
    stems = (name.removesuffix("_blocks") for name in entries if name.endswith("_proj_blocks"))
    changed = {
        f"{stem}_blocks": stem
        for stem in stems
        if entries[f"{stem}_blocks"].dtype in _PLAIN_TYPES and not entries.keys() & {stem, f"{stem}_scales"}
    }
    if not changed:
        return None
    old, new = min(changed.items())
    description = f"Renamed {len(changed):,} unquantized tensors that were saved under MXFP4's names: {old} is {new}."
    return Mend(description, tensors=changed)


def drop_quantization_config(source: Source, entries: Entries, settings: SourceSettings) -> Mend | None:
    is_plain = all(entry.dtype in _PLAIN_TYPES for entry in entries.values())
    if not (entries and is_plain and source.text_config.get("quantization_config")):
        return None
    if any(map(_QUANTIZER_STATE.search, entries)):
        return None
    description = f"Removed quantization_config from {CONFIG}, since none of the tensors is quantized."
    return Mend(description, {CONFIG: edit_config(source, {}, _QUANTIZATION_KEYS), "hf_quant_config.json": None})


def untie_trained_head(source: Source, entries: Entries, settings: SourceSettings) -> Mend | None:
    """transformers uses a stored head that differs from the embedding, but vLLM and ModelOpt trust the config."""
    shapes = select_language_model(shapes_of(entries))
    heads, embeddings = (list(filter(pattern.search, shapes)) for pattern in (OUTPUT, EMBEDDING))
    if not (source.text_config.get("tie_word_embeddings") and len(heads) == len(embeddings) == 1):
        return None
    if not source.is_pickled:  # a pickle lists its head only if that has a storage of its own
        try:
            samples = sample_tensors(source, [*heads, *embeddings])
        except (InputError, NoRangesError):
            return None
        if len(samples) < 2 or samples[heads[0]] == samples[embeddings[0]]:
            return None
    description = f"Set tie_word_embeddings to false in {CONFIG}, since the weights hold an output layer of their own."
    return Mend(description, {CONFIG: edit_config(source, {"tie_word_embeddings": False})})


def edit_config(source: Source, values: Mapping[str, object], removed: Collection[str] = ()) -> bytes:
    def edit(config: Mapping[str, Any]) -> dict[str, Any]:
        return {**{key: value for key, value in config.items() if key not in removed}, **values}

    config = edit(source.config)
    if text := config.get("text_config"):
        config["text_config"] = edit(text)
    return json.dumps(config, indent=2).encode()
