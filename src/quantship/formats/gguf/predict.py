"""Dry runs of llama.cpp's converter and quantizer, on sparse files that have real headers and no weights.

They find an unsupported source before its weights are downloaded, and predict a variant's tensors for `plan` and `fit`.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from gguf import GGUFWriter

from quantship.api.estimates import FileSize
from quantship.api.fit import SizedModel
from quantship.core import progress
from quantship.core.errors import InputError, ToolError, UnsupportedError
from quantship.core.files import BLOCK_BYTES, sha256_json
from quantship.core.process import Job
from quantship.core.step import Step
from quantship.core.store import Store
from quantship.core.text_files import TEXT_SUFFIXES, require_size, strip_bom
from quantship.core.units import MIB
from quantship.formats.gguf.artifact import bits_per_weight, detect_variant
from quantship.formats.gguf.checks.trial import require_a_usable_header
from quantship.formats.gguf.convert import NeedsWeightsError, converter_inputs, header_fields, run_converter
from quantship.formats.gguf.memory import read_layout
from quantship.formats.gguf.quantize import find_type_obstacle
from quantship.formats.gguf.toolchain import LlamaCpp, ensure_llama_cpp
from quantship.formats.gguf.toolchain_build import CONVERTER
from quantship.formats.gguf.tune.choices import data_bytes
from quantship.recipe.model import GgufSettings, Recipe
from quantship.recipe.variants import BASELINE, MODELOPT_VARIANTS, TUNED, is_tuned_gguf
from quantship.source.checkpoint import checksum_files
from quantship.source.files import notice_files
from quantship.source.gguf import UNQUANTIZED, copy_headers, model_of, open_headers, stem_of
from quantship.source.gguf_header import TENSOR_TYPES, Gguf, Header, Tensor, read_parts, type_shares
from quantship.source.saved_config import MTP_KEYS
from quantship.source.source import Source
from quantship.source.staging import stage_files
from quantship.source.tensors import Entries, safetensors_header

_GGUF_PADDING = 1 << 16  # more than any alignment
_HEADER, _TYPES, _WEIGHTS = "header.gguf", "types.json", "model.safetensors"
_CHANGED = re.compile(r"^\[ *\d+/ *\d+\] (?P<name>\S+) .*-> +(?P<mib>[\d.]+) MiB \((?P<type>\w+)\)", re.MULTILINE)
_CHECK_THE_CONFIG = (
    "Check the model's config, or choose a llama.cpp version that supports it in the recipe's llama_cpp section."
)
_EXCEPTION = re.compile(r"^(?:[\w.]*(?:Error|Exception)\b|ERROR:).*", re.MULTILINE)
_SMALL_BYTES = 2e9


def needs_trial_conversion(llama: LlamaCpp, source: Source) -> bool:
    """Whether to dry-run the conversion before downloading the weights.

    A small, ordinary source needs no dry run: its real conversion is as quick, and gives the same errors.
    """
    config, tokenizer = source.text_config, "tokenizer_config.json"
    if source.is_gguf:
        return True
    if source.weight_bytes > _SMALL_BYTES or any(map(config.get, ("quantization_config", *MTP_KEYS))):
        return True
    if tokenizer in source.files and "auto_map" in source.read_json(tokenizer):
        return True
    names, folder = source.config.get("architectures"), llama.tree.folder
    quoted = f'"{names[0] if isinstance(names, list) and names else names}"'.encode()
    return not any(quoted in path.read_bytes() for path in (folder / CONVERTER, *folder.glob("conversion/*.py")))


def run_trial_conversion(
    store: Store, llama: LlamaCpp, source: Source, entries: Entries, recipe: Recipe, names: Collection[str] = ()
) -> dict[str, FileSize]:
    """Raise any error that the conversion would raise, and predict the sizes of the variants in `names`."""
    if source.is_gguf:
        with tempfile.TemporaryDirectory() as scratch:
            gguf = copy_headers(source.open, source.weight_sizes, Path(scratch))
            _require_a_known_pre_tokenizer(llama, gguf, source)
            paths = [Path(scratch, name) for name in source.weights]
            predict_quant(store, llama, source.name, paths, BASELINE, recipe.gguf)  # refuses an unknown architecture
            return _predict_sizes(store, llama, source.name, paths, recipe, names)
    path = _convert_header(store, llama, source, entries, recipe.source.allow_code, projector=False)
    if not path or _is_packed(source):
        return {}
    if source.has_vision and recipe.gguf.projector:
        _convert_header(store, llama, source, entries, recipe.source.allow_code, projector=True)
    require_a_usable_header(read_parts([path], needs_data=False), source)
    return _predict_sizes(store, llama, source.name, [path], recipe, names)


def _require_a_known_pre_tokenizer(llama: LlamaCpp, gguf: Gguf, source: Source) -> None:
    """Raise UnsupportedError if llama.cpp does not know the GGUF's pre-tokenizer.

    The name is looked up in llama.cpp's source code, because no tool loads a vocabulary without the weights.
    """
    name, known = gguf.text("tokenizer.ggml.pre"), llama.tree.folder / "src" / "llama-vocab.cpp"
    is_used = name and gguf.text("tokenizer.ggml.model") == "gpt2"
    if is_used and known.is_file() and f'"{name}"'.encode() not in known.read_bytes():
        raise UnsupportedError(
            f"This llama.cpp does not know the pre-tokenizer {str(name)[:100]} of {source.file}.",
            "In the recipe's llama_cpp section, choose the llama.cpp version that converted this file.",
        )


def _predict_sizes(
    store: Store, llama: LlamaCpp, model: str, paths: list[Path], recipe: Recipe, names: Collection[str]
) -> dict[str, FileSize]:
    if not names:  # return before using llama.cpp's binaries, which may still be compiling
        return {}
    baseline, sizes = read_parts(paths, needs_data=False), {}
    known, header_bytes = llama.quant_types(), sum(path.stat().st_size for path in paths)
    for name in (name for name in names if name.removeprefix(TUNED) in known):
        kind = name.removeprefix(TUNED)
        is_made = kind == BASELINE == baseline.declared_type
        gguf = baseline if is_made else predict_quant(store, llama, model, paths, kind, recipe.gguf)
        tensors = list(gguf.tensors.values())
        size_bytes = header_bytes + data_bytes(gguf)
        sizes[name] = FileSize(size_bytes, bits_per_weight(tensors), type_shares(tensors), read_layout(gguf))
    return sizes


def _is_packed(source: Source) -> bool:
    """Whether the source has packed FP4 weights, which the converter must read in full before it writes a header."""
    stated = source.text_config.get("quantization_config") or {}
    is_fp4 = re.search(r"modelopt|fp4", f"{stated.get('quant_method')} {stated.get('format')}")
    return bool(is_fp4) or "hf_quant_config.json" in source.files


def _convert_header(
    store: Store, llama: LlamaCpp, source: Source, entries: Entries, allow_code: bool, *, projector: bool
) -> Path | None:
    """Convert the source's config, tokenizer and tensor list. Return None if the converter needs the weights."""
    left_out = {*source.weights, *source.export_only, *notice_files(source.files, source.card.license_file)}
    names = [name for name in source.files if name not in left_out and not name.endswith(".index.json")]

    def run(job: Job) -> None:
        options = ["--vocab-only"] if _is_packed(source) else []
        with _sparse_checkpoint(entries) as folder:
            for name in names:
                _copy_without_bom(source, name, folder / name)
            with stage_files(source.name, folder.joinpath, [*names, _WEIGHTS], folder, allow_code) as view:
                run_converter(
                    job, llama, view, _HEADER, card=source.card, projector=projector, options=options, writes="header"
                )

    hashes = checksum_files(store.home, source, names, "read the tokenizer")
    inputs = {
        "source": sha256_json([names, hashes, entries, header_fields(source.card)]),
        **converter_inputs(llama, source.name, allow_code),
    }
    step = Step("predict", source.name, "projector" if projector else "conversion", inputs)
    part = "vision tower" if projector else "source"
    try:
        return store.run(step, run).files[_HEADER].path
    except NeedsWeightsError as error:
        last = error.output.rpartition("\n")[2]
        progress.note(
            f"Could not check the {part} in advance: llama.cpp's converter failed without its weights: {last}\n"
            f"{error.next_step}"
        )
        return None
    except ToolError as error:
        if not (raised := _EXCEPTION.findall(error.output)) or error.cause.startswith("The disk is full"):
            raise  # the converter was killed or could not write, which says nothing about the source
        cause = f"llama.cpp's converter fails on the {part}'s configs, tokenizer or tensor list: {raised[-1]}"
        without = "To release the model without it, set gguf.projector to false in the recipe. " if projector else ""
        raise UnsupportedError(cause, f"{without}{_CHECK_THE_CONFIG}\n{error.next_step}") from error


def _convert_tensor_list(store: Store, llama: LlamaCpp, source: Source, entries: Entries) -> Path:
    """Convert only the config and the tensor list. No source file is copied, so no code can run."""
    files: dict[str, object] = {"config.json": source.config}
    if str(source.config.get("model_type")).startswith("gemma3"):
        # Gemma 3's converter trims the embedding to the number of tokens in tokenizer.json.
        rows = max((entry.shape[0] for name, entry in entries.items() if "embed_tokens" in name), default=0)
        files["tokenizer.json"] = {"model": {"vocab": [0] * rows}, "added_tokens": []}

    def run(job: Job) -> None:
        with _sparse_checkpoint(entries) as folder:
            for name, content in files.items():
                (folder / name).write_text(json.dumps(content))
            with stage_files(source.name, folder.joinpath, [*files, _WEIGHTS], folder, allow_code=False) as view:
                run_converter(job, llama, view, _HEADER, writes="header without vocabulary")

    inputs = {"headers": sha256_json([source.config, entries]), **converter_inputs(llama, source.name, False)}
    return store.run(Step("predict", source.name, "header", inputs), run).files[_HEADER].path


@contextmanager
def _sparse_checkpoint(entries: Entries) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        weight_bytes = sum(entry.size_bytes for entry in entries.values())
        _write_sparse_file(Path(scratch, _WEIGHTS), safetensors_header(entries), weight_bytes)
        yield Path(scratch)


def _copy_without_bom(source: Source, name: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with source.open(name) as file:
        if name.endswith(TEXT_SUFFIXES):
            require_size(f"{name} of {source.origin}", source.files[name])
            path.write_bytes(strip_bom(file.read(), name))
        else:
            with path.open("wb") as copy:
                shutil.copyfileobj(file, copy, BLOCK_BYTES)


def predict_quant(
    store: Store, llama: LlamaCpp, model: str, paths: Sequence[Path], variant: str, settings: GgufSettings
) -> Gguf:
    """Predict tensor types with a llama-quantize dry run. `paths` are an unquantized GGUF's parts, or their headers."""
    baseline = read_parts(paths, needs_data=False)
    parts = list(zip(paths, baseline.headers, strict=True))
    options = ["--output-tensor-type", settings.output_type] if settings.output_type else []
    has_imatrix = settings.imatrix != "none"

    def run(job: Job) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            for path, header in parts:
                _write_sparse_gguf(Path(scratch, path.name), path, header)
            _write_dummy_imatrix(matrix := Path(scratch, ".imatrix"))
            flags = ["--dry-run", "--allow-requantize", *options]
            if has_imatrix:
                flags += ["--imatrix", str(matrix)]
            try:
                job.run("llama-quantize", [llama.tool("llama-quantize"), *flags, Path(scratch, paths[0].name), variant])
            except ToolError as error:
                if match := re.search(r"failed to quantize: (.+)", error.output):
                    cause = f"llama.cpp cannot make {variant} of {model}: {match[1]}."
                    raise UnsupportedError(cause, _CHECK_THE_CONFIG) from error
                raise
        lines = _CHANGED.finditer(job.log.read_text(encoding="utf-8", errors="replace"))
        types = {line["name"]: (line["type"].upper(), float(line["mib"])) for line in lines}
        if not types and variant not in ("F32", "F16", BASELINE):
            raise job.failure("llama-quantize --dry-run printed no tensor types.")
        (job.folder / _TYPES).write_text(json.dumps(types))

    inputs = {
        "header": [hashlib.sha256(_read_header_bytes(*part)).hexdigest() for part in parts],
        "type": variant,
        "tensor types": options,
        "importance matrix": has_imatrix,
        "engine": llama.engine_key,
        "method": 1,
    }
    types = json.loads(store.run(Step("predict", model, variant, inputs), run).files[_TYPES].path.read_bytes())
    changed = {name: _retype_tensor(tensor, *types[name]) for name, tensor in baseline.tensors.items() if name in types}
    return replace(baseline, tensors=baseline.tensors | changed)


def _retype_tensor(tensor: Tensor, name: str, printed_mib: float) -> Tensor:
    """Return the tensor with a new type and size. For a type that only a fork has, use the size in the log."""
    kind = TENSOR_TYPES.get(name)
    size = tensor.weights // kind.block_weights * kind.block_bytes if kind else 0
    is_known = kind and abs(size / MIB - printed_mib) < 0.01
    return replace(tensor, type_name=name, size_bytes=size if is_known else round(printed_mib * MIB))


def _read_header_bytes(path: Path, header: Header) -> bytes:
    """Read the header with its padding, which a header-only file may lack."""
    length = header.tensors[0].offset if header.tensors else path.stat().st_size
    with path.open("rb") as file:
        return file.read(length).ljust(length, b"\0")


def _write_sparse_gguf(path: Path, original: Path, header: Header) -> None:
    start = _read_header_bytes(original, header)
    end = max((tensor.offset + tensor.size_bytes for tensor in header.tensors), default=len(start))
    _write_sparse_file(path, start, end - len(start) + _GGUF_PADDING)


def _write_dummy_imatrix(path: Path) -> None:
    """Write a dummy importance matrix: llama-quantize picks some types by whether it has one at all."""
    writer = GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for suffix in ("in_sum2", "counts"):
        writer.add_tensor(f"none.weight.{suffix}", np.ones(1, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_sparse_file(path: Path, start: bytes, hole_bytes: int) -> None:
    path.write_bytes(start)
    os.truncate(path, len(start) + hole_bytes)


def size_file(store: Store, path: Path, variant: str | None, recipe: Recipe) -> SizedModel:
    """Read the memory layout of a GGUF, or predict the layout that it would have once quantized to `variant`."""
    paths, gguf = open_headers(path, needs_data=False)
    own = detect_variant(gguf, stem_of(path))
    if variant and variant != own:
        _refuse_tuned(variant)
        if variant in MODELOPT_VARIANTS:
            raise InputError(
                f"{path.name} is a GGUF, but {variant} is made from a checkpoint.", "Pass the file's source checkpoint."
            )
        if {tensor.type_name for tensor in gguf.tensors.values()} - UNQUANTIZED:
            next_step = (
                f"Leave --quant out, or pass the source or a BF16 file to estimate the memory that {variant} needs."
            )
            raise InputError(f"{path.name} is already quantized, to {own}.", next_step)
        gguf = predict_quant(store, _ensure_toolchain(variant, recipe), model_of(path), paths, variant, recipe.gguf)
    layout = read_layout(gguf)
    if not any(layer.attention or layer.recurrence for layer in layout.layers):
        raise InputError(
            f"The header of {path.name} describes no attention or recurrent layer.", "Pass a language model's GGUF."
        )
    return SizedModel(model_of(path), variant or own, layout)


def size_source(store: Store, variant: str, source: Source, entries: Entries, recipe: Recipe) -> SizedModel:
    _refuse_tuned(variant)
    if any(name.endswith(".weight_scale_2") for name in entries):
        raise InputError(
            f"{source.name} is already quantized, to NVFP4.", "Leave --quant out, or pass the unquantized model."
        )
    llama = _ensure_toolchain(variant, recipe)
    paths = [_convert_tensor_list(store, llama, source, entries)]
    if variant == BASELINE:
        gguf = read_parts(paths, needs_data=False)
    else:
        gguf = predict_quant(store, llama, source.name, paths, variant, recipe.gguf)
    return SizedModel(source.name, variant, read_layout(gguf))


def _refuse_tuned(variant: str) -> None:
    if is_tuned_gguf(variant):
        raise InputError(
            f"The tensor types of {variant} are known only after tuning.",
            "Pass the tuned file. To make one that fits your GPUs, release the variant tuned:GPUS@CONTEXT, "
            "such as tuned:2x24GiB@8192.",
        )


def _ensure_toolchain(variant: str, recipe: Recipe) -> LlamaCpp:
    """Install llama.cpp if needed, and check that it supports `variant`.

    The check is here because a fork's quantization types are known only once the fork is built.
    """
    llama = ensure_llama_cpp(recipe.llama_cpp)
    if recipe.llama_cpp.is_fork and (error := find_type_obstacle(variant, recipe, llama.quant_types())):
        raise error
    return llama
