"""Presents an adapter and its base model as one source, whose config, files and tensors are the merged model's."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from quantship.core.errors import InputError, Problems
from quantship.source.hub import Address, cached_repo, parse_address
from quantship.source.lora.config import MERGE_IT_YOURSELF, LoraConfig
from quantship.source.lora.files import combine_files, read_trained_config
from quantship.source.lora.keys import has_lora_tensors, parse_key
from quantship.source.lora.updates import USE_THE_ORIGINAL, Updates, plan_updates
from quantship.source.preflight import check_weight_files
from quantship.source.source import ADAPTER_CONFIG, Mend, Source
from quantship.source.tensors import Entries, read_entries

PASS_THE_BASE = "Pass the model that the adapter was trained on as --base, in 16 bits, as a Hub repo or a folder."
_BITSANDBYTES_NAME = re.compile(r"bnb|bitsandbytes", re.IGNORECASE)


@dataclass(frozen=True)
class Merge:
    into: Source
    """The base model, or for a peft wrapper that was saved whole, the source without the adapter's tensors."""
    updates: Updates


def name_base(adapter: Source) -> str:
    """Return the base model that an adapter's config names, as a folder or a Hub address."""
    config = LoraConfig.read(adapter)
    name = config.base_model_name_or_path[:300]
    if not name:
        raise InputError(f"{ADAPTER_CONFIG} of {adapter.origin} names no base model.", PASS_THE_BASE)
    # An adapter from the Hub must not be able to choose a folder of this machine.
    is_folder = os.path.isdir(os.path.expanduser(name))  # noqa: PTH111, PTH112 (pathlib raises for odd names)
    if is_folder and adapter.is_local:
        return name
    if Path(name).parent.name == "snapshots" and (repo := cached_repo(Path(name))):
        return str(Address(repo, Path(name).name))
    address = parse_address(name)
    if not address or address.folder:
        cause = f"{adapter.origin} was trained on the folder {name}, which is not available here."
        raise InputError(cause, PASS_THE_BASE)
    if _BITSANDBYTES_NAME.search(name):
        raise InputError(f"{adapter.origin} was trained on {name}, a bitsandbytes model.", USE_THE_ORIGINAL)
    return f"hf://{Address(address.repo, address.revision or config.revision or None)}"


def apply_adapter(adapter: Source) -> Source:
    base, config = adapter.base, LoraConfig.read(adapter)
    assert base
    if base.declares_bitsandbytes:
        raise InputError(f"The base model {base.origin} is quantized with bitsandbytes.", USE_THE_ORIGINAL)
    own, theirs = _list_tensors(adapter, base)
    if not own:
        raise InputError(
            f"{adapter.weights[0]} of {adapter.origin} holds no tensors.",
            "Save the adapter again with save_pretrained.",
        )
    trained = replace(base, config=read_trained_config(adapter, base))
    updates = plan_updates(config, own, trained, theirs)
    weights = {name: base.files[name] for name in (*base.weights, *base.export_only)}
    files = {name: size for name, size in adapter.files.items() if name not in (*adapter.weights, ADAPTER_CONFIG)}
    merged = replace(
        adapter,
        files=files | weights,
        weights=base.weights,
        export_only=base.export_only,
        card=adapter.card.filled_from(base.card),
        merge=Merge(base, updates),
        original=adapter,
    )
    borrowed = combine_files(adapter, base, trained.config, updates)
    return merged.with_mend(Mend(_describe(config, updates, "the base model"), files=borrowed))


def merge_saved_wrapper(source: Source, entries: Entries) -> Source:
    """Merge a peft model that was saved whole, with the adapter's tensors among the base model's."""
    if ADAPTER_CONFIG not in source.files:
        raise InputError(
            f"{source.origin} is a PEFT wrapper that was saved whole, with its LoRA tensors unmerged. Without "
            f"{ADAPTER_CONFIG}, their scale (lora_alpha) is unknown.",
            f"Put the adapter's {ADAPTER_CONFIG} beside the weights. Or: {MERGE_IT_YOURSELF}",
        )
    config, keys = LoraConfig.read(source), {name: parse_key(name) for name in entries}
    renames = {name: key.name if key.role in ("plain", "frozen") else None for name, key in keys.items()}
    base = source.with_mend(Mend("Left out the adapter's tensors.", tensors=renames))
    own = {name: entry for name, entry in entries.items() if not renames[name]}
    updates = plan_updates(config, own, base, base.rename_tensors(entries))
    files = {**combine_files(source, source, source.config, updates), ADAPTER_CONFIG: None}
    description = _describe(config, updates, "the weights that it was saved with")
    return replace(source, merge=Merge(base, updates), original=source).with_mend(Mend(description, files=files))


def is_saved_wrapper(source: Source, entries: Entries) -> bool:
    is_declared = ADAPTER_CONFIG in source.files and not all(parse_key(name).is_whole for name in entries)
    return is_declared or has_lora_tensors(entries)


def _list_tensors(*sources: Source) -> list[Entries]:
    problems, listed = Problems(), list[Entries]()
    for source in sources:
        with problems.collect():
            if (entries := read_entries(check_weight_files(source))) is None:
                cause = f"Cannot list the tensors of {source.origin}: the server does not support range requests."
                raise InputError(cause, "Download it with `hf download`, and give the folder.")
            listed.append(entries)
    problems.raise_any()
    return listed


def _describe(config: LoraConfig, updates: Updates, target: str) -> str:
    method = "DoRA" if config.use_dora else "LoRA"
    settings = f"rank {config.r}, alpha {config.lora_alpha:g}{', rsLoRA' * config.use_rslora}"
    sentences = [f"Merged the {method} adapter ({settings}) into {len(updates.by_tensor):,} tensors of {target}."]
    if updates.vocab_size:
        sentences.append(f"The embedding now has {updates.vocab_size:,} rows.")
    if updates.unties_head:
        sentences.append("The output head is no longer tied to the embedding, since the adapter makes them differ.")
    return " ".join(sentences)
