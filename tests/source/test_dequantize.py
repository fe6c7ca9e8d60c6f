"""FP8 and MXFP4 sources: their BF16 copy, and what `plan` offers for them."""

import json
import math

import numpy as np
import pytest

from quantship.core.errors import InputError, UnsupportedError
from quantship.pipeline.estimate.sizes import estimate_release
from quantship.pipeline.plan import make_plan
from quantship.recipe.model import SourceSettings
from quantship.source import transformers_run
from quantship.source.checkpoint import fetch_checkpoint
from quantship.source.dequantize import dequantize_checkpoint
from quantship.source.files import INDEX
from quantship.source.safetensors_file import read_tensors
from quantship.source.source import resolve_source
from quantship.source.tensors import Entry, safetensors_header
from tests.support.files import checkpoint_files, write_files

WEIGHT = "model.layers.0.mlp.up_proj.weight"
FP8, BLOCKS = {"quant_method": "fp8"}, {"quant_method": "fp8", "weight_block_size": [2, 2]}
CHANNELS = {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": {"type": "float", "num_bits": 8}}}}
ONES = ("F8_E4M3", np.full((3, 4), 0x38, np.uint8))


def floats(values):
    return "F32", np.array(values, np.float32)


def encode(tensors):
    header = safetensors_header(
        {name: Entry(dtype, each.shape, each.nbytes) for name, (dtype, each) in tensors.items()}
    )
    return header + b"".join(each.tobytes() for _, each in tensors.values())


@pytest.fixture
def dequantize(store, tmp_path):
    def run(declared, *shards, **more_files):
        files = {f"model-0000{n}-of-0000{len(shards)}.safetensors": shard for n, shard in enumerate(shards, 1)}
        index = {"weight_map": {name: file for file, shard in files.items() for name in shard}}
        configs = {INDEX: index, "config.json": {"model_type": "llama", "quantization_config": declared}}
        files |= {f"{name}.safetensors": tensors for name, tensors in more_files.items()}
        write_files(tmp_path / "model", {name: encode(tensors) for name, tensors in files.items()})
        write_files(tmp_path / "model", {name: json.dumps(value).encode() for name, value in configs.items()})
        source = resolve_source(str(tmp_path / "model"), SourceSettings())
        return dequantize_checkpoint(store, fetch_checkpoint(store, source))

    return run


def values(checkpoint, *files):
    tensors = read_tensors(map(checkpoint.path, files or checkpoint.source.weights))
    assert {tensor.dtype for tensor in tensors.values()} == {"BF16"}
    return {name: tensor.values().tolist() for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("declared", "suffix", "scales", "rows"),
    [
        (BLOCKS, "_scale_inv", floats([[1, 2], [3, 4]]), [[1, 1, 2, 2], [1, 1, 2, 2], [3, 3, 4, 4]]),
        (
            BLOCKS,
            "_scale_inv",
            ("F8_E8M0", np.array([[127, 128], [126, 126]], np.uint8)),
            [[1, 1, 2, 2]] * 2 + [[0.5] * 4],
        ),
        (FP8, "_scale", floats(3), [[3] * 4] * 3),
        (CHANNELS, "_scale", floats([[1], [2], [3]]), [[1] * 4, [2] * 4, [3] * 4]),
        ({"quant_method": "fbgemm_fp8"}, "_scale", floats([1, 2, 3]), [[1] * 4, [2] * 4, [3] * 4]),
        ({"quant_algo": "FP8_PB_WO"}, "_scale", floats([[[[1], [2]]]]), [[1, 1, 2, 2]] * 3),
        (FP8, "_scale", floats(1 + 3 * 2**-8), [[1 + 2**-6] * 4] * 3),
    ],
    ids=["ragged blocks", "powers of two", "tensor", "channels", "flat channels", "ModelOpt's blocks", "a tie"],
)
def test_fp8_scales_cover_their_weights_from_any_shard(dequantize, declared, suffix, scales, rows):
    activations = {WEIGHT.replace("weight", "input_scale"): floats(1)}
    checkpoint = dequantize(declared, {WEIGHT: ONES}, {WEIGHT + suffix: scales, **activations})
    assert values(checkpoint) == {WEIGHT: rows}
    assert json.loads(checkpoint.path(INDEX).read_bytes())["weight_map"].keys() == {WEIGHT}
    assert (
        json.loads(checkpoint.path("config.json").read_bytes()) == checkpoint.source.config == {"model_type": "llama"}
    )
    assert "quantization_config" in checkpoint.as_given.source.config


def test_stacked_experts_and_an_mtp_file_are_dequantized(dequantize):
    name, stack = "model.layers.0.mlp.experts.down_proj", ("F8_E5M2", np.full((2, 1, 2), 0x3C, np.uint8))
    mtp = {"mtp.fc.weight": ONES, "mtp.fc.weight_scale": floats(2)}
    checkpoint = dequantize(FP8, {name: stack, f"{name}_scale_inv": floats([2, 3])}, mtp=mtp)
    assert values(checkpoint) == {name: [[[2, 2]], [[3, 3]]]}
    assert values(checkpoint, "mtp.safetensors") == {"mtp.fc.weight": [[2] * 4] * 3}


def test_mxfp4_experts_come_out_as_gpt_oss_has_them_unquantized(dequantize):
    name, codes = "model.layers.0.mlp.experts.down_proj", np.full((1, 2, 1, 16), 0xF1, np.uint8)
    scales = np.array([[[127], [129]]], np.uint8)
    checkpoint = dequantize(
        {"quant_method": "mxfp4"}, {f"{name}_blocks": ("U8", codes), f"{name}_scales": ("U8", scales)}
    )
    assert values(checkpoint) == {name: [[[0.5, 2], [-6, -24]] * 16]}


def test_scales_that_do_not_fit_or_are_missing_are_refused(dequantize):
    with pytest.raises(InputError, match=r"the shape \[2, 2\].*\n.*weight_block_size"):
        dequantize(FP8, {WEIGHT: ONES, f"{WEIGHT}_scale_inv": floats([[1, 2], [3, 4]])})
    with pytest.raises(InputError, match=r"layers\.1.* has no scales"):
        dequantize(FP8, {WEIGHT: ONES, f"{WEIGHT}_scale": floats(1), WEIGHT.replace("0", "1"): ONES})


def write_headers(folder, tensors, **config):
    """Write a checkpoint whose weights are a hole in a sparse file."""
    entries = {"model.embed_tokens.weight": Entry("BF16", (100, 256), 51200)}
    for name, (dtype, *shape) in tensors.items():
        entries[name] = Entry(dtype, tuple(shape), math.prod(shape) * (4 if dtype == "F32" else 1))
    write_files(folder, checkpoint_files(**config) | {"model.safetensors": safetensors_header(entries)})
    with (folder / "model.safetensors").open("r+b") as file:
        file.truncate(file.seek(0, 2) + sum(entry.size_bytes for entry in entries.values()))
    return str(folder)


def write_gpt_oss(folder, width):
    name, shape = "model.layers.0.mlp.experts.down_proj", (4, 256, width // 32)
    tensors = {f"{name}_blocks": ("U8", *shape, 16), f"{name}_scales": ("U8", *shape)}
    return write_headers(folder, tensors, model_type="gpt_oss", quantization_config={"quant_method": "mxfp4"})


@pytest.mark.parametrize(("width", "smaller"), [(2880, []), (512, ["Q2_K", "Q3_K_M"])])
def test_mxfp4_experts_get_their_native_type_and_no_default_that_enlarges_them(tmp_path, width, smaller):
    plan = make_plan(write_gpt_oss(tmp_path / "model", width))
    assert plan.variants.names == ("MXFP4_MOE", *smaller)
    reasons = {skipped.name: skipped.reason for skipped in plan.variants.skipped}
    assert "save nothing" in reasons["Q4_K_M"] and "save nothing" in reasons["Q5_K_M"]
    assert "vLLM cannot load" in reasons["NVFP4"]
    estimate = estimate_release(plan)
    assert estimate.parameters == 100 * 256 + 4 * 256 * width
    assert estimate.baseline_bytes == pytest.approx(estimate.source_bytes, rel=0.02)
    assert estimate.variants[0].size_bytes < estimate.source_bytes


def test_a_type_that_the_user_names_is_made_of_an_mxfp4_source(tmp_path):
    assert make_plan(write_gpt_oss(tmp_path / "model", 2880), quants=["Q5_K_M"]).variants.names == ("Q5_K_M",)


def test_an_fp8_source_gets_nvfp4_and_the_plan_counts_its_copy_once(tmp_path):
    tensors = {WEIGHT: ("F8_E4M3", 4096, 4096), f"{WEIGHT}_scale_inv": ("F32", 32, 32)}
    source = write_headers(tmp_path / "model", tensors, quantization_config=BLOCKS | {"weight_block_size": [128, 128]})
    assert "NVFP4" in make_plan(source).variants.names
    with pytest.raises(UnsupportedError, match="already quantized, to FP8"):
        make_plan(source, quants=["FP8"])

    def disk(variant, depth):
        return estimate_release(make_plan(source, quants=[variant], depth=depth)).disk_bytes

    copy_bytes = 2 * 4096**2
    assert copy_bytes < disk("Q8_0", "standard") - disk("Q8_0", "static") < 2 * copy_bytes
    assert disk("NVFP4", "standard") - disk("NVFP4", "static") < copy_bytes


def test_too_little_memory_is_found_before_a_copy_is_written(store, tmp_path, monkeypatch):
    source = resolve_source(write_gpt_oss(tmp_path / "model", 512), SourceSettings())
    monkeypatch.setattr(transformers_run, "total_memory_bytes", lambda: 1 << 20)
    with pytest.raises(transformers_run.CannotRunError, match="more memory"):
        transformers_run.run_in_transformers(store, None, fetch_checkpoint(store, source), False, None, "", {})
    assert store.runs == []
