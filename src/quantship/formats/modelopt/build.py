"""Quantizes a checkpoint with ModelOpt, repacks it as a GGUF, and chooses layers to keep in BF16 after a rejection.

The repack lets llama.cpp run the quantized weights on a machine without a GPU.
"""

import json
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from pydantic import JsonValue

from quantship.core import progress
from quantship.core.errors import ToolError, UnsupportedError
from quantship.core.files import sha256_json
from quantship.core.locks import lock_all_devices, lock_cores
from quantship.core.machine import free_memory_bytes, this_machine
from quantship.core.process import Job
from quantship.core.step import Step, StoredFile
from quantship.core.store import Store
from quantship.corpus.text import Corpus, Text, explain_template_timeout
from quantship.formats.gguf.artifact import GgufArtifact
from quantship.formats.gguf.convert import converter_inputs, run_converter
from quantship.formats.gguf.toolchain import LlamaCpp
from quantship.formats.gguf.tune.layout import solve_in_subprocess
from quantship.formats.gguf.tune.sensitivity import estimate_sensitivity
from quantship.formats.gguf.tune.tuner import Tuner
from quantship.formats.modelopt.assemble import assemble
from quantship.formats.modelopt.calibration_text import (
    USABLE_SHARE,
    count_cache_bytes,
    list_prompts,
    may_extend,
    plan_writing,
)
from quantship.formats.modelopt.export import Calibration, Export, Headers, get_unpacked_shape, read_headers
from quantship.formats.modelopt.layers import choose_layers, count_kept_bits, get_fusion_group, unit_of
from quantship.formats.modelopt.shared_mlp import split_fused_mlps
from quantship.formats.modelopt.toolchain import ModelOpt
from quantship.formats.tensor_names import experts_of
from quantship.recipe.model import Recipe
from quantship.recipe.variants import FP8, NVFP4
from quantship.source.checkpoint import Checkpoint
from quantship.source.dequantize import dequantize_checkpoint
from quantship.source.quantized import dequantize_entries
from quantship.source.safetensors_file import NVFP4_BITS
from quantship.source.staging import stage_checkpoint, stage_files
from quantship.source.tensors import read_entries, read_shapes, shapes_of
from quantship.source.transformers_run import RefusedError

_EXPORT = "export"
_CALIBRATION = "calibration.json"
_REFUSAL = "refusal.json"
_GGML_BLOCK_WEIGHTS = 64
# The converter permutes q and k rows for RoPE in these architectures, but skips that for NVFP4 tensors.
_UNORDERED_ATTENTION = ("DeciLMForCausalLM",)
_CONVERTER_REFUSALS = ("ValueError: Can not map tensor", "NotImplementedError")
_USE_VLLM = "On a machine with a GPU, vLLM can test and serve the checkpoint without converting it to a GGUF."
# glibc keeps the trimmings of torch's aligned blocks in these caches, where they stop freed blocks from being reused.
_MALLOC = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}
_KEPT = "kept.txt"
_EXCLUDE = "List the layers to leave unquantized in the recipe's modelopt.exclude."


def quantize(
    store: Store, modelopt: ModelOpt, checkpoint: Checkpoint, corpus: Corpus, recipe: Recipe, variant: str
) -> Export:
    checkpoint = dequantize_checkpoint(store, checkpoint)
    settings, source = recipe.modelopt, checkpoint.source
    layers = choose_layers(variant, source, read_shapes(checkpoint.on_disk) or {}, settings)
    choices = {
        "scheme": "W8A8" if variant == FP8 else settings.scheme,
        "preset": layers.preset,
        "method": "max" if variant == FP8 else settings.method,
        "kv_cache": settings.kv_cache,
        "allow_code": recipe.source.allow_code,
    }
    text, chunks = None, None
    text_inputs: object = None
    # Weight-only max scaling needs no forward pass.
    if (choices["scheme"], choices["method"], choices["kv_cache"]) != ("W4A16", "max", "none"):
        usual = corpus.calibration
        assert usual
        if any(map(experts_of, layers.units)) and may_extend(
            variant, source, recipe, usual.chunks * usual.chunk_tokens
        ):
            extended = extend_text(store, modelopt, checkpoint, corpus, recipe)
            chunks, text_inputs = str(extended.path), extended.sha256
        else:
            text, text_inputs = _describe_text(usual), usual.inputs

    def run(job: Job) -> None:
        with tempfile.TemporaryDirectory(dir=job.folder) as scratch:
            fields = {**choices, "units": sorted(layers.units), "text": text, "chunks": chunks}
            _run_modelopt(job, modelopt, "modelopt_quantize.py", checkpoint, fields, raw := Path(scratch, "raw"))
            assemble(checkpoint, raw, job.folder / _EXPORT)

    inputs = {
        "source": checkpoint.digest,
        **{name if name == "allow_code" else f"modelopt.{name}": value for name, value in choices.items()},
        "layers": sha256_json(sorted(layers.units)),
        "calibration text": text_inputs,
        "Python packages": modelopt.packages_key,
        "method": 10,
    }
    output = store.run(Step("quantize", checkpoint.name, variant, inputs, _lock_devices), run)
    files = {name.removeprefix(f"{_EXPORT}/"): file for name, file in output.files.items() if name != _CALIBRATION}
    calibration = Calibration.model_validate_json(output.files[_CALIBRATION].path.read_bytes())
    if this_machine().gpus and calibration.device == "cpu":
        progress.note(
            f"{variant} was calibrated on the CPU: ModelOpt's torch found no GPU with room for one layer. "
            "Check the driver and the free GPU memory."
        )
    return Export(checkpoint.name, variant, output.folder / _EXPORT, files, calibration)


def extend_text(store: Store, modelopt: ModelOpt, checkpoint: Checkpoint, corpus: Corpus, recipe: Recipe) -> StoredFile:
    """Extend the calibration text until it reaches every expert. NVFP4 and FP8 share the file of token ids."""
    usual = corpus.calibration
    assert usual
    longest = corpus.extended_calibration or usual
    writing = plan_writing(checkpoint.source, recipe, this_machine())
    plan = {"new_tokens": writing.new_tokens, "most_chunks": writing.most_tokens // usual.chunk_tokens}
    prompts, allow_code = list_prompts(writing), recipe.source.allow_code

    def run(job: Job) -> None:
        text = _describe_text(longest) | {"least_chunks": usual.chunks}
        fields: dict[str, object] = {"text": text, "writing": plan, "prompts": prompts, "allow_code": allow_code}
        fields |= {"usable_share": USABLE_SHARE, "cache_bytes": count_cache_bytes(checkpoint.source)}
        _run_modelopt(job, modelopt, "extend_text.py", checkpoint, fields)

    inputs = {
        "source": checkpoint.digest,
        "allow_code": allow_code,
        "calibration text": [usual.inputs, longest.inputs],
        "text that the model writes": [plan, sha256_json(prompts)],
        "Python packages": modelopt.packages_key,
        "method": 1,
    }
    return store.run(Step("calibration", checkpoint.name, "text", inputs, _lock_devices), run).files["chunks.json"]


def _describe_text(text: Text) -> dict[str, object]:
    return {"path": str(text.file.path), "chunk_tokens": text.chunk_tokens, "most_chunks": text.chunks}


def _lock_devices() -> AbstractContextManager[object]:
    return lock_all_devices(bool(this_machine().gpus))


def describe_calibration(export: Export) -> dict[str, JsonValue]:
    calibration = export.calibration
    assert calibration
    left_out = {"unreached_experts", "uncalibrated_experts", "ending", "text_ends_before_cap"}
    facts = calibration.model_dump(mode="json", exclude=left_out)
    return facts | {"experts_reached": calibration.experts - len(calibration.unreached_experts)}


def _run_modelopt(
    job: Job, modelopt: ModelOpt, script: str, checkpoint: Checkpoint, fields: Mapping[str, object], *outputs: Path
) -> None:
    try:
        with stage_checkpoint(checkpoint, job.folder, bool(fields["allow_code"])) as view:
            request = view.folder.parent.with_name("request.json")
            # Read the free memory only now, after the previous holder of the device lock has released it.
            request.write_text(json.dumps({**fields, "memory": free_memory_bytes()}))
            with explain_template_timeout(checkpoint.name):
                modelopt.run_script(
                    job, f"formats/modelopt/scripts/{script}", [view.folder, request, *outputs], view.env | _MALLOC
                )
    except ToolError as error:
        if (job.folder / _REFUSAL).is_file():
            raise UnsupportedError(*json.loads((job.folder / _REFUSAL).read_bytes())) from error
        if match := re.search(r"No module named '(\w+)|not found in your environment: (\w+)", error.output):
            raise UnsupportedError(
                f"The model needs the Python module {match[1] or match[2]}, which is not in ModelOpt's toolchain.",
                "Add its package to modelopt.packages in the recipe.",
            ) from error
        raise


def repack(store: Store, llama: LlamaCpp, export: Export, allow_code: bool) -> GgufArtifact:
    """Convert an export to a GGUF. NVFP4 keeps its codes and scales; FP8 is dequantized to BF16."""
    variant, name = f"{export.variant}_GGUF", f"{export.model}-{export.variant}.gguf"
    headers = read_headers(export)
    _require_repackable(headers, llama)

    def run(job: Job) -> None:
        with stage_files(export.model, export.folder.joinpath, export.files, job.folder, allow_code) as view:
            split_fused_mlps(view.folder, headers)
            # The converter would otherwise keep all NVFP4 tensors in memory until it writes the file.
            options = [] if export.variant == FP8 else ["--use-temp-file"]
            on_disk = replace(view, env=view.env | {"TMPDIR": str(view.folder.parent)})
            try:
                run_converter(job, llama, on_disk, name, options=options)
            except (ToolError, UnsupportedError) as error:
                # The advice for a source that does not convert is of no use for an export.
                failure = error if isinstance(error, ToolError) else error.__cause__
                lines = failure.output.splitlines() if isinstance(failure, ToolError) else []
                if refusals := [line for line in lines if line.startswith(_CONVERTER_REFUSALS)]:
                    cause = f"llama.cpp cannot repack this {export.variant} checkpoint as a GGUF: {refusals[-1]}"
                    raise UnsupportedError(cause, _USE_VLLM) from error
                raise

    inputs = {"export": export.digest, **converter_inputs(llama, export.model, allow_code)}
    output = store.run(Step("repack", export.model, variant, inputs, lock_cores), run)
    return GgufArtifact(export.model, variant, (output.files[name],))


def _require_repackable(headers: Headers, llama: LlamaCpp) -> None:
    packed = {module: tensor for module, tensor in headers.quantized.items() if tensor.dtype == "U8"}
    for module, tensor in packed.items():
        if (width := get_unpacked_shape(f"{module}.weight", tensor)[-1]) % _GGML_BLOCK_WEIGHTS:
            raise UnsupportedError(
                f"llama.cpp's NVFP4 needs a multiple of {_GGML_BLOCK_WEIGHTS} weights per row; {module} has {width}.",
                f"Add such layers to modelopt.exclude in the recipe, or use vLLM. {_USE_VLLM}",
            )
    architecture = (headers.config.get("architectures") or [None])[0]
    is_affected = architecture in _UNORDERED_ATTENTION and not llama.settings.is_fork
    if is_affected and any(module.endswith(".q_proj") for module in packed):
        raise UnsupportedError(
            f"llama.cpp repacks the NVFP4 attention of {architecture} with its rows in the wrong order.",
            f"Set modelopt.layers to mlp in the recipe, or use vLLM. {_USE_VLLM}",
        )


def choose_layers_to_exclude(tuner: Tuner, variant: str, more_bytes: int) -> list[str]:
    """Choose the layers to leave unquantized, within `more_bytes`. Layers that an engine fuses are chosen together."""
    source, kind = tuner.checkpoint.on_disk, FP8 if variant == FP8 else NVFP4
    shapes = shapes_of(dequantize_entries(source, read_entries(source) or {}))
    quantized = choose_layers(kind, source, shapes, tuner.recipe.modelopt).tensors
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for name in (name for name in shapes if name in quantized):
        groups[get_fusion_group(unit_of(name))].append(name)

    def run(job: Job) -> None:
        cause, damage = "Cannot estimate which layers are most sensitive.", defaultdict[tuple[str, ...], float](float)
        try:
            sensitivity = estimate_sensitivity(tuner)
        except RefusedError as error:
            raise UnsupportedError(f"{cause} {error}", _EXCLUDE) from error
        for name, each in sensitivity.by_source_name.items():
            damage[_identify_module(name)] += each
        harms = [sum(damage[place] for place in set(map(_identify_module, names))) for names in groups.values()]
        if not any(harms):
            raise UnsupportedError(cause, _EXCLUDE)
        bytes_per_weight = (count_kept_bits(source) - (8 if kind == FP8 else NVFP4_BITS)) / 8
        sizes = [bytes_per_weight * sum(math.prod(shapes[name]) for name in names) for names in groups.values()]
        options = [[(harm, 0, 0), (0, size, 1)] for harm, size in zip(harms, sizes, strict=True)]
        choice = solve_in_subprocess(job, options, [more_bytes, len(groups) - 1]) or [0] * len(groups)
        kept = (name for names, is_kept in zip(groups.values(), choice, strict=True) if is_kept for name in names)
        (job.folder / _KEPT).write_text("\n".join(dict.fromkeys(map(unit_of, kept))))

    inputs = {"layers": sorted(groups), "type": kind, "allowance": more_bytes, **tuner.inputs}
    output = tuner.store.run(Step("repair", tuner.bf16.model, f"{variant} layers", inputs), run)
    return output.files[_KEPT].path.read_text().splitlines()


def _identify_module(name: str) -> tuple[str, ...]:
    """Identify a module by its layer number and last name parts, which survive transformers' renaming."""
    unit = unit_of(name)
    return (*re.findall(r"\.(\d+)\.", unit)[:1], *unit.split(".")[-1 if unit.endswith(".experts") else -2 :])
