"""Repacks an export as a GGUF, so that llama.cpp can run the quantized weights on a machine without a GPU."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantship.core.errors import ToolError, UnsupportedError
from quantship.core.locks import lock_cores
from quantship.core.process import Job
from quantship.core.step import Step
from quantship.core.store import Store
from quantship.formats.gguf.artifact import GgufArtifact
from quantship.formats.gguf.convert import converter_inputs, run_converter
from quantship.formats.gguf.toolchain import LlamaCpp
from quantship.formats.modelopt.export import (
    CONFIG,
    QUANT_CONFIG,
    Export,
    Headers,
    get_unpacked_shape,
    read_headers,
)
from quantship.formats.modelopt.shared_mlp import split_fused_mlps
from quantship.recipe.variants import FP8, label_checkpoint
from quantship.source.staging import stage_files

GGML_BLOCK_WEIGHTS = 64
# The converter permutes q and k rows for RoPE in this architecture, but skips that for NVFP4 tensors.
_UNORDERED_ATTENTION = "DeciLMForCausalLM"
_CONVERTER_REFUSALS = ("ValueError: Can not map tensor", "NotImplementedError")
_USE_VLLM = "On a machine with a GPU, vLLM can test and serve the checkpoint without converting it to a GGUF."


def repack(store: Store, llama: LlamaCpp, export: Export, allow_code: bool) -> GgufArtifact:
    """Convert an export to a GGUF. NVFP4 keeps its codes and scales; FP8 is dequantized to BF16."""
    variant, name = f"{export.variant}_GGUF", f"{export.model}-{label_checkpoint(export.variant)}.gguf"
    headers = read_headers(export)
    _require_repackable(headers, llama)

    def run(job: Job) -> None:
        with stage_files(export.model, export.folder.joinpath, export.files, job.folder, allow_code) as view:
            split_fused_mlps(view.folder, headers)
            if headers.declared.layers:
                _declare_one_scheme(view.folder)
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


def _declare_one_scheme(staged: Path) -> None:
    """Remove the list of layers from the staged configs: the converter refuses vLLM's names for them.

    The converter tells FP8 from NVFP4 by each tensor's type.
    """
    for name, key in ((CONFIG, "quantization_config"), (QUANT_CONFIG, "quantization")):
        if (path := staged / name).exists() and key in (config := json.loads(path.read_bytes())):
            config[key] |= {"quant_algo": "W4A16_NVFP4", "quantized_layers": {}}
            path.unlink()
            path.write_text(json.dumps(config))


def has_unordered_attention(config: Mapping[str, Any]) -> bool:
    return _UNORDERED_ATTENTION in (config.get("architectures") or ())


def _require_repackable(headers: Headers, llama: LlamaCpp) -> None:
    packed = {module: tensor for module, tensor in headers.quantized.items() if tensor.dtype == "U8"}
    for module, tensor in packed.items():
        if (width := get_unpacked_shape(f"{module}.weight", tensor)[-1]) % GGML_BLOCK_WEIGHTS:
            raise UnsupportedError(
                f"llama.cpp's NVFP4 needs a multiple of {GGML_BLOCK_WEIGHTS} weights per row; {module} has {width}.",
                f"Add such layers to modelopt.exclude in the recipe. {_USE_VLLM}",
            )
    is_affected = has_unordered_attention(headers.config) and not llama.settings.is_fork
    if is_affected and any(module.endswith(".q_proj") for module in packed):
        raise UnsupportedError(
            f"llama.cpp repacks the NVFP4 attention of {_UNORDERED_ATTENTION} with its rows in the wrong order.",
            f"Set modelopt.layers to mlp in the recipe. {_USE_VLLM}",
        )
