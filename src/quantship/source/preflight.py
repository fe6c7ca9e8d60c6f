"""Checks a source before any download, from its configs, its tokenizer and its tensor headers."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from quantship.core.errors import InputError, Problems
from quantship.source.files import VOCABULARIES, format_names, match_names
from quantship.source.hub import NoRangesError
from quantship.source.retrieval import task_of
from quantship.source.samples import list_unselected_shards, sample_tensors
from quantship.source.source import Source
from quantship.source.tensors import EMBEDDING, NOT_THE_LANGUAGE_MODEL, Entries, Entry, Shapes, read_entries, shapes_of

_POINTER, _POINTER_BYTES = b"version https://git-lfs", range(100, 300)
_TOKEN_FILES = ("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "vocab.json")
_LAYER = re.compile(r"(?:^|\.)(\d{1,6})\.")
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_BITSANDBYTES = (".absmax", ".SCB")
_HEAD = re.compile(r"(?:^|\.)(?:lm_head|embed_out|unembed|output_layer)\.")
_SAMPLED_ON_THE_HUB = 8
# Placeholder tokens for images and audio are never looked up in the embedding.
_PLACEHOLDER = re.compile(r"image|audio|video|soft_token", re.IGNORECASE)


def inspect_source(source: Source, problems: Problems, *, is_whole: bool = True) -> dict[str, Entry] | None:
    """Check a source, and add each fault to `problems`. Return its tensors, or None if they cannot all be listed."""
    if source.is_gguf:  # its header was validated when the source was resolved
        return read_entries(source)
    pointers, entries = _read_headers(source, problems)
    if not match_names(source.files, VOCABULARIES):
        cause = f"{source.origin} has no tokenizer: no tokenizer.json, tokenizer.model or vocab.json."
        problems.add(InputError(cause, "Save the tokenizer beside the weights, or copy the base model's."))
    tokens = dict[int, tuple[str, str]]()
    for name in (name for name in _TOKEN_FILES if name in source.files and name not in pointers):
        with problems.collect():
            tokens = _read_tokens(source, name) | tokens
    if not entries:
        return entries
    if unusable := _find_unusable_weights(source, entries):
        problems.add(unusable)
        return None
    shapes = {name: shape for name, shape in shapes_of(entries).items() if not NOT_THE_LANGUAGE_MODEL.search(name)}
    rows = max((shape[0] for name, shape in shapes.items() if shape and EMBEDDING.search(name)), default=None)
    if rows:
        problems.add(*_check_vocabulary_size(source, tokens, rows))
    if not is_whole:
        return None
    problems.add(*_check_layer_count(source, list(shapes)), *_check_output_layer(source, shapes))
    with problems.collect(), suppress(NoRangesError):
        _require_one_model(source, entries)
    return entries


def check_weight_files(draft: Source) -> Source:
    """Check only that the weight files are complete. A draft model may have no tokenizer or embedding."""
    _read_headers(draft, problems := Problems())
    problems.raise_any()
    return draft


def _read_headers(source: Source, problems: Problems) -> tuple[list[str], dict[str, Entry] | None]:
    """Return the files that are Git LFS pointers, and the tensors if they can be read."""
    entries = None
    large = source.files if source.is_local else (*source.weights, *match_names(source.files, VOCABULARIES))
    if pointers := [name for name in large if _is_pointer(source, name)]:
        cause = f"{source.origin} has Git LFS pointers instead of {format_names(pointers)}."
        problems.add(InputError(cause, "Fetch the files themselves, with `git lfs pull` or `hf download`."))
    if not set(pointers) & set(source.weights):
        with problems.collect():
            entries = read_entries(source)
    return pointers, entries


def _find_unusable_weights(source: Source, entries: Entries) -> InputError | None:
    """Recognize tensors that hold no weights, or weights that no tool here can read."""
    if empty := [
        name for name, entry in entries.items() if entry.shape == (0,) and name.endswith((".weight", ".bias"))
    ]:
        return InputError(
            f"{source.origin} has empty tensors, as a save under DeepSpeed ZeRO-3 leaves them: {format_names(empty)}.",
            "Gather the weights with zero_to_fp32.py from the checkpoint's folder, or save the model again with "
            "stage3_gather_16bit_weights_on_model_save.",
        )
    if flat := [name for name in entries if name.endswith("_flat_param")]:
        return InputError(
            f"{source.origin} has FSDP's flattened parameters in place of the model's: {format_names(flat)}.",
            "Save the model again with the state dict type FULL_STATE_DICT.",
        )
    if any(
        entry.dtype == "U32" and name.removesuffix("weight") + "scales" in entries for name, entry in entries.items()
    ):
        return InputError(
            f"{source.origin} is already quantized, in MLX's format.",
            "Give the 16-bit original. For a fine-tune, fuse its adapter with `mlx_lm.fuse --dequantize`.",
        )
    if source.declares_bitsandbytes or any(name.endswith(_BITSANDBYTES) for name in entries):
        return InputError(
            f"{source.origin} is already quantized, with bitsandbytes.",
            "Give the 16-bit original. For a fine-tune, give its LoRA adapter, and that original as --base.",
        )
    return None


def needs_own_head(source: Source) -> bool:
    """Whether the model generates text, and its config says that the output layer is not the embedding."""
    stated = {config.get("tie_word_embeddings") for config in (source.config, source.text_config)} - {None}
    generates = re.search("CausalLM|LMHead|ConditionalGeneration", str(source.config.get("architectures")))
    return stated == {False} and bool(generates) and task_of(source) == "generation"


def _check_output_layer(source: Source, shapes: Shapes) -> Iterator[InputError]:
    """llama.cpp would silently use the embedding in place of a missing output layer."""
    rows = [shape[:1] for name, shape in shapes.items() if EMBEDDING.search(name)]
    # Some architectures have their own name for it.
    has_head = any(
        _HEAD.search(name) or (shape[:1] in rows and not EMBEDDING.search(name)) for name, shape in shapes.items()
    )
    if needs_own_head(source) and rows and not has_head:
        yield InputError(
            "config.json sets tie_word_embeddings to false, but the weights have no lm_head.",
            "Save the model again with its output layer, or set that key to true if the model was trained tied.",
        )


def _require_one_model(source: Source, entries: Entries) -> None:
    if not (sharded := list_unselected_shards(source)):
        return
    is_same = read_entries(sharded) == entries
    if is_same and not source.is_pickled:
        names = set(sorted(entries)[:: 1 if source.is_local else -(-len(entries) // _SAMPLED_ON_THE_HUB)])
        is_same = sample_tensors(source, names) == sample_tensors(sharded, names)
    if not is_same:
        raise InputError(
            f"{source.origin} holds two different models: {source.weights[0]}, which transformers loads, and the "
            f"shards that {source.weights[0]}.index.json names.",
            "Delete the older one: either that file, or the shards with their index.",
        )


def _is_pointer(source: Source, name: str) -> bool:
    if source.files[name] not in _POINTER_BYTES:
        return False
    with source.open(name) as file:
        return file.read(len(_POINTER)) == _POINTER


def _read_tokens(source: Source, name: str) -> dict[int, tuple[str, str]]:
    """Map each token ID to the token and the name of its file."""
    if name == "vocab.json" and "tokenizer.json" in source.files:
        return {}
    try:
        return {int(number): (str(token), name) for number, token in _list_tokens(name, source.read_json(name))}
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        return {}  # an unknown layout, which transformers will check later


def _list_tokens(name: str, data: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    if name == "tokenizer_config.json":
        yield from ((number, token["content"]) for number, token in (data.get("added_tokens_decoder") or {}).items())
    elif name == "tokenizer.json":
        vocabulary = (data.get("model") or {}).get("vocab") or {}
        if isinstance(vocabulary, dict):
            yield from ((number, token) for token, number in vocabulary.items())
        else:
            yield from enumerate(piece[0] for piece in vocabulary)
        yield from ((token["id"], token["content"]) for token in data.get("added_tokens") or ())
    else:
        yield from ((number, token) for token, number in data.items())


def _check_vocabulary_size(source: Source, tokens: dict[int, tuple[str, str]], rows: int) -> Iterator[InputError]:
    beyond = sorted(n for n, (token, _) in tokens.items() if n >= rows and not _PLACEHOLDER.search(token))
    if beyond:
        token, file = tokens[beyond[0]]
        yield InputError(
            f"The tokenizer is larger than the embedding, which has {rows:,} rows: {file} has {len(beyond):,} more "
            f"tokens, starting at {token[:40]!r} with the id {beyond[0]:,}.",
            "Call resize_token_embeddings and save the model again, or take the added tokens out.",
        )
    if isinstance(vocab_size := source.text_config.get("vocab_size"), int) and vocab_size > rows:
        cause = f"config.json has a vocab_size of {vocab_size:,}, but the embedding has {rows:,} rows."
        yield InputError(cause, "Correct vocab_size, or use the config that was saved with these weights.")


def _check_layer_count(source: Source, names: list[str]) -> Iterator[InputError]:
    config = source.text_config
    counts = {key: config[key] for key in _LAYER_COUNTS if isinstance(config.get(key), int)}
    present = {int(match[1]) for name in names if (match := _LAYER.search(name))}
    if not counts or not present:
        return
    key, blocks = min(counts, key=counts.__getitem__), config.get("block_configs")
    empty = {number for number, block in enumerate(blocks if isinstance(blocks, list) else ()) if _is_empty(block)}
    known = present | empty
    if absent := [str(number) for number in range(min(counts[key], 100_000)) if number not in known]:
        yield InputError(
            f"config.json has {counts[key]:,} layers in {key}, but the weights lack layer {format_names(absent)}.",
            f"Correct {key} if the model was pruned, or else save or copy its weights again.",
        )


def _is_empty(block: object) -> bool:
    """Return whether a block has neither attention nor an FFN, as in Nemotron's pruned models."""
    return isinstance(block, dict) and all(isinstance(part, dict) and part.get("no_op") for part in block.values())
