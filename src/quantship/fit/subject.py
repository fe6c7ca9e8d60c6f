"""Opens what `quantship fit` is asked about. No weight is read or downloaded."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from quantship.errors import BadArtifactError, InputError
from quantship.fit import checkpoint
from quantship.fit.gguf import read_layout
from quantship.fit.layout import Layout
from quantship.fit.predict import predict_gguf, predict_quant
from quantship.profile.profile import EngineName
from quantship.recipe.model import Recipe
from quantship.source.gguf import copy_headers
from quantship.source.source import names_a_file_on_the_hub, resolve_source
from quantship.source.tensors import read_entries
from quantship.store.store import Store
from quantship.toolchains.llama_cpp import LlamaCpp, ensure_llama_cpp
from quantship.variant.gguf.found import UNQUANTIZED, model_of, open_headers, stem_of, variant_of
from quantship.variant.gguf.types import obstacle, pinned_types
from quantship.variant.names import BASELINE, CHECKPOINT_VARIANTS, NVFP4, NVFP4_GGUF, canonical_name, is_tuned


@dataclass(frozen=True)
class Subject:
    model: str
    variant: str
    engine: EngineName
    layout: Layout
    has_fp8_cache: bool = False
    """A checkpoint can declare one, and vLLM then takes it."""


def open_subject(store: Store, text: str, quant: str | None, engine: EngineName | None, recipe: Recipe) -> Subject:
    path, quant = Path(text).expanduser(), None if quant is None else canonical_name(quant)
    if quant is not None and is_tuned(quant):
        next_step = "Give its file, or release it as tuned:GPUS@CONTEXT, such as tuned:2x24GiB@8192, to make it fit."
        raise InputError(f"The layout of {quant} is known only once it is made.", next_step)
    if quant is not None and quant not in (*CHECKPOINT_VARIANTS, NVFP4_GGUF) and not recipe.llama_cpp.is_fork:
        _require_type(quant, recipe, [*pinned_types(), *CHECKPOINT_VARIANTS])
    if path.is_dir() and not (path / "config.json").exists() and (inside := sorted(path.glob("*.gguf"))):
        raise InputError(f"{text} is a folder of GGUF files.", f"Give one of them, such as {inside[0]}.")
    try:
        if path.is_file() or (path.suffix == ".gguf" and not path.is_dir() and not names_a_file_on_the_hub(text)):
            return _gguf(store, path, quant, engine, recipe)
    except BadArtifactError as error:
        raise InputError(error.message, "Download or copy it again. Its header is enough.") from error
    return _checkpoint(store, text, quant, engine, recipe)


def _gguf(store: Store, path: Path, quant: str | None, engine: EngineName | None, recipe: Recipe) -> Subject:
    paths, gguf = open_headers(path, needs_data=False)
    own = variant_of(gguf, stem_of(path))
    if engine == "vllm" or (quant != own and quant in (*CHECKPOINT_VARIANTS, NVFP4_GGUF)):
        raise InputError(f"{path.name} is a GGUF, and vLLM, NVFP4 and FP8 take a checkpoint.", "Give its source.")
    if quant and quant != own:
        if {tensor.type_name for tensor in gguf.tensors.values()} - UNQUANTIZED:
            next_step = f"Leave --quant out, or give the source or a BF16 file to predict {quant}."
            raise InputError(f"{path.name} is already quantized, to {own}.", next_step)
        gguf = predict_quant(store, _llama(quant, recipe), model_of(path), paths, quant, recipe.gguf)
    layout = read_layout(gguf)
    if not any(layer.attention or layer.recurrence for layer in layout.layers):
        raise InputError(f"The header of {path.name} tells of no attention and no state.", "Give a language model.")
    return Subject(model_of(path), quant or own, "llama.cpp", layout)


def _checkpoint(store: Store, text: str, quant: str | None, engine: EngineName | None, recipe: Recipe) -> Subject:
    source = resolve_source(text, recipe.source)
    if source.is_gguf:
        with tempfile.TemporaryDirectory() as scratch:
            copy_headers(source.open, source.weight_sizes, Path(scratch))
            return _gguf(store, Path(scratch, source.weights[0]), quant, engine, recipe)
    entries: checkpoint.Entries | None = read_entries(source, needs_data=False)
    if not entries:
        next_step = "Download it and give its folder, or make a GGUF with `quantship release` and give that."
        raise InputError(f"The shapes of the tensors of {source.name} cannot be read without its weights.", next_step)
    own = checkpoint.quantization_of(source, entries)
    variant = quant or own or BASELINE
    is_for_vllm = variant in CHECKPOINT_VARIANTS or variant == own
    if variant == NVFP4_GGUF or (is_for_vllm and engine == "llama.cpp"):
        raise InputError(f"The GGUF of {variant} cannot be predicted.", "Release it, and give the repacked file.")
    if own and variant != own and (is_for_vllm or own == NVFP4 or engine == "vllm"):
        raise InputError(f"{source.name} is already quantized, to {own}.", "Leave --quant out, or give its source.")
    if engine == "vllm" and not is_for_vllm and variant != BASELINE:
        raise InputError(f"{variant} is a type of llama.cpp.", "Leave --engine out, or choose NVFP4, FP8 or BF16.")
    if not is_for_vllm and engine != "vllm":
        gguf = predict_gguf(store, _llama(variant, recipe), source, entries, variant, recipe.gguf)
        return Subject(source.name, variant, "llama.cpp", read_layout(gguf))
    has_fp8_cache = checkpoint.has_fp8_cache(entries)
    if not own and variant != BASELINE:
        entries = checkpoint.exported(source, entries, variant, recipe.modelopt)
        has_fp8_cache = recipe.modelopt.kv_cache == "fp8"
    if not (layout := checkpoint.layout_of_tensors(source, entries)):
        next_step = "It needs the counts of layers and heads under their usual keys. A GGUF type does not."
        raise InputError(f"The config.json of {source.name} does not tell its layers.", next_step)
    return Subject(source.name, variant, "vllm", layout, has_fp8_cache)


def _llama(variant: str, recipe: Recipe) -> LlamaCpp:
    llama = ensure_llama_cpp(recipe.llama_cpp)
    if recipe.llama_cpp.is_fork:
        _require_type(variant, recipe, llama.quant_types())
    return llama


def _require_type(variant: str, recipe: Recipe, known: list[str]) -> None:
    if error := obstacle(variant, recipe, known):
        raise error
