"""Opens a source with the mends that it needs, which its configs and tensor headers show."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from quantship.core.errors import InputError, UnreachableError
from quantship.recipe.fields import LOCAL_BASE
from quantship.recipe.model import SourceSettings
from quantship.source.hub import cached_repo
from quantship.source.leftovers import (
    drop_quantization_config,
    rename_unpacked_experts,
    strip_wrapper_prefix,
    untie_trained_head,
)
from quantship.source.lora.adapter import PASS_THE_BASE, apply_adapter, is_saved_wrapper, merge_saved_wrapper, name_base
from quantship.source.lora.config import LoraConfig
from quantship.source.retrieval import borrow_pooling, keep_bert_pooler
from quantship.source.saved_config import drop_missing_mtp_head, respell_layer_types
from quantship.source.saved_tokenizer import (
    list_added_tokens,
    restore_pre_tokenizer,
    restore_sentencepiece_model,
    restore_tokenizer_class,
)
from quantship.source.source import ADAPTER_CONFIG, Mend, Source, resolve_source_or_adapter
from quantship.source.tensors import Entries, read_entries

_MAX_STACKED_ADAPTERS = 8
Mender = Callable[[Source, Entries, SourceSettings], Mend | None]
"""Returns None if the source does not need this mend. The entries are empty if the headers cannot be read."""
# In order: each sees the source as the earlier ones left it.
MENDERS: tuple[Mender, ...] = (
    strip_wrapper_prefix,
    rename_unpacked_experts,
    drop_quantization_config,
    untie_trained_head,
    borrow_pooling,
    keep_bert_pooler,
    drop_missing_mtp_head,
    respell_layer_types,
    restore_pre_tokenizer,
    restore_tokenizer_class,
    restore_sentencepiece_model,
    list_added_tokens,
)


def open_source(text: str, settings: SourceSettings, bases: Sequence[str] = ()) -> Source:
    """Resolve the model that is to be released or compared with, merge it if it is an adapter, and mend it.

    `bases` overrides the recipe and the adapters' configs. It lists the base model, then that model's base, and so on.
    """
    bases = bases or [*filter(None, [settings.base])]
    source = resolve_source_or_adapter(text, settings.model_copy(update={"base": next(iter(bases), None)}))
    return _combine(replace(source, name=settings.name or source.name), settings, bases, depth=0)


def _combine(source: Source, settings: SourceSettings, bases: Sequence[str], depth: int) -> Source:
    if source.is_adapter:
        LoraConfig.read(source)  # refuse an adapter that cannot be merged before asking for its base
    if bases or source.is_adapter:
        source = replace(source, base=_open_base(source, settings, bases, depth + 1))
    return mend_source(apply_adapter(source) if source.is_adapter else source, settings)


def _open_base(source: Source, settings: SourceSettings, bases: Sequence[str], depth: int) -> Source:
    text = bases[0] if bases else name_base(source)
    # Full weights beside an adapter are the base, if the adapter is in the same folder.
    own = settings.model_copy(update={"base": None, "name": None, "ignore_adapter": True})
    try:
        base = resolve_source_or_adapter(text, own)
    except InputError as error:
        kind = UnreachableError if isinstance(error, UnreachableError) else InputError
        if bases:
            raise kind(f"Cannot use the base model. {error.cause}", error.next_step) from error
        cause = f"Cannot use the base model that {ADAPTER_CONFIG} of {source.origin} names. {error.cause}"
        raise kind(cause, f"{error.next_step} Or: {PASS_THE_BASE}") from error
    if base.is_gguf:
        raise InputError(f"The base model {base.origin} is a GGUF.", "Pass its transformers checkpoint as --base.")
    if base.is_adapter and depth >= _MAX_STACKED_ADAPTERS:
        raise InputError(f"The adapter {base.origin} has no full model as its base, only adapters.", PASS_THE_BASE)
    if isinstance(base.location, Path) and not cached_repo(base.location):
        base = replace(base, name=LOCAL_BASE)  # the name gets published
    return _combine(base, own, bases[1:], depth)


def mend_source(source: Source, settings: SourceSettings) -> Source:
    if source.is_gguf:
        return source
    entries: Entries = {}
    with suppress(InputError):  # preflight reports it, together with the other problems
        entries = read_entries(source, needs_data=False) or {}
    if not source.merge and is_saved_wrapper(source, entries):
        source = merge_saved_wrapper(source, entries)
        entries = read_entries(source) or {}
    elif ADAPTER_CONFIG in source.files:  # a leftover beside merged weights
        description = f"Left out {ADAPTER_CONFIG}, since the source has no adapter's tensors."
        source = source.with_mend(Mend(description, files={ADAPTER_CONFIG: None}))
    for mender in MENDERS:
        if mend := mender(source, entries, settings):
            source = source.with_mend(mend)
            entries = replace(source, mends=(mend,)).rename_tensors(entries)
    return source
