"""Stacked experts, as the export and the audit split them, on synthetic tensors."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from quantship.core.errors import UnsupportedError
from quantship.core.files import sha256_file
from quantship.core.step import StoredFile
from quantship.formats.modelopt.assemble import assemble
from quantship.formats.modelopt.audit.rules import check_declaration
from quantship.formats.modelopt.audit.weights import compare_weights
from quantship.formats.modelopt.export import Export, read_headers
from quantship.formats.modelopt.layers import choose_layers
from quantship.recipe.model import ModelOptSettings, SourceSettings
from quantship.source.checkpoint import fetch_checkpoint
from quantship.source.safetensors_file import E4M3
from quantship.source.source import resolve_source
from tests.formats.modelopt.test_modelopt_choices import MOE, source_with
from tests.source.test_dequantize import encode, floats
from tests.support.files import write_files

LAYER = "model.layers.0"
GATE_UP, DOWN = (np.random.default_rng(0).integers(8, 100, shape, np.uint8) for shape in ((2, 32, 48), (2, 48, 16)))
PARTS = {"gate_proj": GATE_UP[:, :16], "up_proj": GATE_UP[:, 16:], "down_proj": DOWN}
GRANITE = {"block_sparse_moe.input_linear.weight": GATE_UP, "block_sparse_moe.output_linear.weight": DOWN}
TRANSPOSED = {"mlp.experts.gate_up_proj": GATE_UP.swapaxes(1, 2), "mlp.experts.down_proj": DOWN.swapaxes(1, 2)}
STEP = {f"moe.{part}.weight": codes for part, codes in PARTS.items()}


def plain(tensors):
    return {f"{LAYER}.{name}": floats(E4M3[codes]) for name, codes in tensors.items()}


def in_fp8(tensors):
    exported = {}
    for name, codes in tensors.items():
        stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        exported |= {name: ("F8_E4M3", codes), f"{stem}weight_scale": floats(1), f"{stem}input_scale": floats(1)}
    return {f"{LAYER}.{name}": tensor for name, tensor in exported.items()}


def by_expert(block, parts=PARTS):
    return {f"{block}.experts.{n}.{part}.weight": codes[n] for part, codes in parts.items() for n in range(2)}


@pytest.fixture
def assembled(store, tmp_path):
    def run(source, raw, excluded=(), **config):
        files = {"config.json": json.dumps(config).encode(), "model.safetensors": encode(source)}
        folder = write_files(tmp_path / "source", files)
        checkpoint = fetch_checkpoint(store, resolve_source(str(folder), SourceSettings()))
        section = {"quant_algo": "FP8", "quant_method": "modelopt"}
        configs = {
            "config.json": {"quantization_config": section | {"ignore": excluded}},
            "hf_quant_config.json": {"quantization": section | {"exclude_modules": excluded}},
        }
        files = {name: json.dumps(value).encode() for name, value in configs.items()}
        assemble(
            checkpoint, write_files(tmp_path / "raw", files | {"model.safetensors": encode(raw)}), tmp_path / "out"
        )
        stored = {p.name: StoredFile(p, p.stat().st_size, sha256_file(p)) for p in (tmp_path / "out").iterdir()}
        headers = read_headers(Export("model", "FP8", tmp_path / "out", stored))
        activity = SimpleNamespace(advance=lambda _: None)
        return headers, [*compare_weights(headers, checkpoint, activity), *check_declaration(headers)]

    return run


@pytest.mark.parametrize(
    ("source", "raw", "block"),
    [
        (GRANITE, by_expert("block_sparse_moe"), "block_sparse_moe"),
        (TRANSPOSED, by_expert("mlp"), "mlp"),
        (TRANSPOSED, TRANSPOSED, "mlp"),
        (STEP, by_expert("mlp"), "moe"),
        (STEP, STEP, "moe"),
    ],
    ids=["other names", "transposed", "left transposed", "a renamed block", "left stacked"],
)
def test_any_stack_is_exported_as_a_matrix_for_each_expert(assembled, source, raw, block):
    headers, faults = assembled(plain(source), in_fp8(raw))
    wanted = in_fp8(by_expert(block))
    assert {name: tensor.stored().tolist() for name, tensor in headers.tensors.items()} == {
        name: values.tolist() for name, (_, values) in wanted.items()
    }
    assert faults == []


@pytest.mark.parametrize(("source", "block"), [(GRANITE, "block_sparse_moe"), (TRANSPOSED, "mlp")])
def test_the_audit_catches_gate_and_up_changing_places(assembled, source, block):
    swapped = PARTS | {"gate_proj": PARTS["up_proj"], "up_proj": PARTS["gate_proj"]}
    _, faults = assembled(plain(source), in_fp8(by_expert(block, swapped)))
    assert [fault.check for fault in faults] == ["weights"] * 4


def test_unquantized_experts_keep_the_sources_stacks_and_are_excluded_under_their_name(assembled):
    dense = {"self_attn.o_proj.weight": DOWN[0]}
    headers, faults = assembled(plain(STEP | dense), plain(by_expert("mlp")) | in_fp8(dense), [f"{LAYER}.mlp*"])
    assert headers.weights.keys() == plain(STEP | dense).keys()
    assert f"{LAYER}.moe.experts" in headers.declared.excluded
    assert faults == []


def test_a_module_that_vllm_renames_is_excluded_under_vllms_name(assembled):
    mamba = plain({"mamba.in_proj.weight": DOWN[0]})
    raw = in_fp8(by_expert("block_sparse_moe")) | mamba
    headers, faults = assembled(plain(GRANITE) | mamba, raw, [f"{LAYER}.mamba*"], model_type="granitemoehybrid")
    assert faults == []
    headers.declarations.pop("hf_quant_config.json")
    object.__setattr__(headers.declared, "excluded", frozenset([f"{LAYER}.mamba*"]))
    assert [fault.subject for fault in check_declaration(headers)] == [f"{LAYER}.mamba.in_proj"]


def test_zamba2_is_excluded_under_vllms_names_without_catching_other_layers(assembled):
    shared = ("self_attn.q_proj", "self_attn.linear_q_adapter_list.2.0", "feed_forward.gate_up_proj_adapter_list.2.1")
    modules = ("linear", "mamba_decoder.mamba.in_proj", *(f"shared_transformer.{name}" for name in shared))
    kept, in_proj = plain({f"{name}.weight": DOWN[0] for name in modules}), {"mamba.in_proj.weight": DOWN[0]}
    source, raw = (
        kept | {name.replace(LAYER, "model.layers.10"): tensor for name, tensor in tensors.items()}
        for tensors in (plain(in_proj), in_fp8(in_proj))
    )
    headers, faults = assembled(source, raw, model_type="zamba2", layers_block_type=["hybrid"] + ["mamba"] * 10)
    assert faults == []
    assert headers.declared.excluded == {
        *("[1].linear", "[1].mixer.in_proj", "model.qkv_proj", "model.linear_q_adapter.A"),
        "model.feed_forward.gate_up_proj_adapter_list.2.B",
    }


def test_stacks_outside_an_experts_module_are_chosen_and_excluded_as_experts():
    shapes = {f"model.layers.{n}.{name}": codes.shape for n in range(2) for name, codes in GRANITE.items()}
    settings = ModelOptSettings(exclude=("model.layers.1.block_sparse_moe.experts",))
    layers = choose_layers("NVFP4", source_with(MOE), shapes, settings)
    assert (layers.preset, layers.units) == ("experts", {f"{LAYER}.block_sparse_moe.experts"})
    assert layers.tensors == plain(GRANITE).keys()


def test_a_stack_of_an_unknown_layout_is_refused_before_the_download():
    with pytest.raises(UnsupportedError, match=r"experts\.fc1\.weight stacks its experts in an unknown layout"):
        choose_layers("NVFP4", source_with(MOE), {f"{LAYER}.mlp.experts.fc1.weight": (2, 16, 16)}, ModelOptSettings())
