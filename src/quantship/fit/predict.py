"""The GGUF that a release would make, tensor by tensor, from headers alone.

llama.cpp's own converter and quantizer decide every name, shape and type. They work on stand-ins, which lie in the
system's temporary folder: in the store they would be hashed, and counted at their full size.
"""

import hashlib
import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from quantship.errors import ToolError, UnsupportedError
from quantship.files import sha256_json
from quantship.fit import stand_ins
from quantship.fit.checkpoint import Entries
from quantship.process import Job
from quantship.recipe.model import GgufSettings
from quantship.source.source import Source
from quantship.source.staging import staged_files
from quantship.store.step import Step
from quantship.store.store import Store
from quantship.toolchains.llama_cpp import LlamaCpp
from quantship.toolchains.llama_cpp_source import CONVERTER
from quantship.units import MIB
from quantship.variant.gguf.artifact import Gguf, read_parts
from quantship.variant.gguf.convert import converter_inputs, restate_rotary_share
from quantship.variant.gguf.header import TENSOR_TYPES, Tensor
from quantship.variant.names import BASELINE

_HEADER, _TYPES = "header.gguf", "types.json"
_REFUSAL = re.compile(r"(?<=failed to quantize: ).+|Model \S+ is not supported|Can not map tensor .+")
_CHANGED = re.compile(r"^\[ *\d+/ *\d+\] (?P<name>\S+) .*-> +(?P<mib>[\d.]+) MiB \((?P<type>\w+)\)", re.MULTILINE)


def predict_gguf(
    store: Store, llama: LlamaCpp, source: Source, entries: Entries, variant: str, settings: GgufSettings
) -> Gguf:
    """It lacks the vocabulary, and its tensors have no data."""
    paths = [_converted_header(store, llama, source, entries)]
    baseline = read_parts(paths, needs_data=False)
    return baseline if variant == BASELINE else predict_quant(store, llama, source.name, paths, variant, settings)


def predict_quant(
    store: Store, llama: LlamaCpp, model: str, paths: Sequence[Path], variant: str, settings: GgufSettings
) -> Gguf:
    """`paths` are the parts of an unquantized GGUF, or only their headers."""
    baseline = read_parts(paths, needs_data=False)
    parts = list(zip(paths, baseline.headers, strict=True))
    options = ["--output-tensor-type", settings.output_type] if settings.output_type else []
    has_imatrix = settings.imatrix != "none"

    def run(job: Job) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            for path, header in parts:
                stand_ins.write_gguf(Path(scratch, path.name), path, header)
            stand_ins.write_imatrix(matrix := Path(scratch, ".imatrix"))
            flags = ["--dry-run", "--allow-requantize", *options, *(("--imatrix", matrix) if has_imatrix else ())]
            try:
                job.run("llama-quantize", [llama.tool("llama-quantize"), *flags, Path(scratch, paths[0].name), variant])
            except ToolError as error:
                _raise_if_refused(error, model, variant)
                raise
        lines = _CHANGED.finditer(job.log.read_text(encoding="utf-8", errors="replace"))
        types = {line["name"]: (line["type"].upper(), float(line["mib"])) for line in lines}
        if not types and variant not in ("F32", "F16", BASELINE):
            raise job.failure("llama-quantize did not say which type each tensor gets.")
        (job.folder / _TYPES).write_text(json.dumps(types))

    inputs = {
        "header": [hashlib.sha256(stand_ins.header_bytes(*part)).hexdigest() for part in parts],
        "type": variant,
        "tensor types": options,
        "importance matrix": has_imatrix,
        "engine": llama.engine_key,
        "method": 1,
    }
    types = json.loads(store.run(Step("predict", model, variant, inputs), run).files[_TYPES].path.read_bytes())
    changed = {name: _as_type(tensor, *types[name]) for name, tensor in baseline.tensors.items() if name in types}
    return replace(baseline, tensors=baseline.tensors | changed)


def _converted_header(store: Store, llama: LlamaCpp, source: Source, entries: Entries) -> Path:
    def run(job: Job) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            names = stand_ins.write_checkpoint(folder := Path(scratch), source, entries)
            with staged_files(source.name, folder.joinpath, names, folder, allow_code=False) as view:
                restate_rotary_share(view)
                arguments = [llama.tree.folder / CONVERTER, view.folder, "--outtype", "bf16", "--outfile", _HEADER]
                try:
                    llama.run_script(job, "convert_header.py", arguments, view.env)
                except ToolError as error:
                    _raise_if_refused(error, source.name, BASELINE)
                    raise

    inputs = {"headers": sha256_json([source.config, entries]), **converter_inputs(llama, source.name, False)}
    return store.run(Step("predict", source.name, "header", inputs), run).files[_HEADER].path


def _raise_if_refused(error: ToolError, model: str, variant: str) -> None:
    if match := _REFUSAL.search(error.output):
        raise UnsupportedError(
            f"llama.cpp cannot make {variant} of {model}: {match[0]}.",
            "Check its header, or name a llama.cpp that knows the model in the recipe's llama_cpp section.",
        ) from error


def _as_type(tensor: Tensor, name: str, printed_mib: float) -> Tensor:
    """The printed size is rounded, and serves for a type that only a fork has."""
    kind = TENSOR_TYPES.get(name)
    size = tensor.weights // kind.block_weights * kind.block_bytes if kind else 0
    is_known = kind and abs(size / MIB - printed_mib) < 0.01
    return replace(tensor, type_name=name, size_bytes=size if is_known else round(printed_mib * MIB))
