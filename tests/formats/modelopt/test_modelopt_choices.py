from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError

from quantship.core.errors import InputError, UnsupportedError
from quantship.core.machine import Gpu, Machine
from quantship.formats.modelopt.layers import choose_layers, find_obstacle, list_warnings
from quantship.recipe.model import ModelOptSettings, Recipe
from quantship.source.safetensors_file import E4M3, decode_nvfp4, nearest_fp8, nearest_nvfp4
from quantship.source.source import Source

CPU = Machine(platform="linux-x86_64", cpu="any", cores=2, memory_bytes=1 << 34, gpus=())
MOE = {"num_experts": 4}
HYBRID = MOE | {"ssm_state_size": 16}
ATTENTION = {f"layers.1.self_attn.{part}_proj" for part in "qkvo"}
MAMBA = {"layers.2.mixer.in_proj", "layers.2.mixer.out_proj"}
EXPERTS = {"layers.10.mlp.experts"}
MLP = {"layers.1.mlp.gate_proj", "layers.1.mlp.up_proj", "layers.10.mlp.shared_expert.down_proj"} | EXPERTS
NEVER = {"embed_tokens", "lm_head", "layers.10.mlp.gate", "mtp.0.mlp.up_proj", "visual.mlp.fc1", "layers.11.mlp.fc1"}
SHAPES = {f"model.{name}.weight": (64, 64) for name in (ATTENTION | MAMBA | MLP | NEVER) - EXPERTS} | {
    f"model.layers.10.mlp.experts.{index}.up_proj.weight": (64, 64) for index in range(4)
}


def source_with(config, weights="model.safetensors"):
    config = {"model_type": "llama", "num_hidden_layers": 11, **config}
    return Source("model", Path("model"), {weights: 1}, (weights,), config)


def chosen(config, variant="NVFP4", shapes=SHAPES, **settings):
    layers = choose_layers(variant, source_with(config), shapes, ModelOptSettings(**settings))
    return layers.preset, {unit.removeprefix("model.") for unit in layers.units}


@pytest.mark.parametrize(
    ("config", "variant", "preset", "units"),
    [
        ({}, "NVFP4", "mlp", MLP),
        (MOE, "NVFP4", "experts", EXPERTS),
        (HYBRID, "NVFP4", "mamba-moe-conservative", MLP),
        (HYBRID | {"hybrid_override_pattern": "M-*-"}, "NVFP4", "mlp", MLP),
        (MOE, "FP8", "all", MLP | MAMBA | ATTENTION),
        (HYBRID, "FP8", "mamba-moe-aggressive", MLP | MAMBA),
    ],
)
def test_the_default_preset_follows_the_architecture(config, variant, preset, units):
    assert chosen(config, variant) == (preset, units)


def test_a_model_without_an_mlp_gets_all_layers():
    shapes = {name: shape for name, shape in SHAPES.items() if "mixer" in name}
    assert chosen({}, shapes=shapes) == ("all", MAMBA)
    with pytest.raises(UnsupportedError, match="no layer"):
        chosen({}, shapes=shapes, layers="mlp")


def test_a_block_that_several_layers_share_stays_unquantized():
    shapes = {f"model.{name}.weight": (64, 64) for name in (*MAMBA, "layers.1.shared_transformer.mlp.down_proj")}
    assert chosen({}, shapes=shapes) == ("all", MAMBA)


@pytest.mark.parametrize(
    ("pattern", "excluded"),
    [
        ("layers.1", ATTENTION | {"layers.1.mlp.gate_proj", "layers.1.mlp.up_proj"}),
        ("*mixer*", MAMBA),
        ("model.layers.2.*", MAMBA),
        ("k_proj", ATTENTION - {"layers.1.self_attn.o_proj"}),
        ("experts.3", EXPERTS),
        ("lm_head", set()),
    ],
)
def test_an_exclusion_covers_the_named_layers_and_those_fused_with_them(pattern, excluded):
    assert chosen(MOE, layers="all", exclude=pattern)[1] == (MLP | MAMBA | ATTENTION) - excluded


@pytest.mark.parametrize(("pattern", "message"), [("self_atn", "Did you mean self_attn"), ("mlp", "leaves no layer")])
def test_an_exclusion_that_matches_nothing_or_everything_is_the_users_error(pattern, message):
    with pytest.raises(InputError, match=message) as raised:
        chosen({}, exclude=[pattern])
    assert not isinstance(raised.value, UnsupportedError)


def test_rows_that_are_not_whole_blocks_are_excluded_from_nvfp4_but_not_fp8():
    shapes = SHAPES | {"model.layers.2.mixer.out_proj.weight": (64, 40)}
    assert "layers.2.mixer.out_proj" not in chosen({}, shapes=shapes, layers="all")[1]
    assert "layers.2.mixer.out_proj" in chosen({}, "FP8", shapes)[1]


def test_settings_accept_loose_spellings():
    typed = ModelOptSettings(scheme="w4a16", layers="MLP_only", method="Local_Hessian", kv_cache="FP8")
    assert typed == ModelOptSettings(scheme="W4A16", layers="mlp", method="local-hessian", kv_cache="fp8")
    assert ModelOptSettings(kv_cache=None).kv_cache == "none"


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"method": "AWQ"}, "use awq-clip"), ({"exclude": "*"}, "every layer"), ({"scheme": "W8A8"}, "W4A4")],
)
def test_invalid_settings_suggest_a_fix(settings, message):
    with pytest.raises(ValidationError, match=message):
        ModelOptSettings(**settings)


OWN_CODE = {"model_type": "nemotron-nas", "auto_map": {"AutoModelForCausalLM": "modeling.Model"}}


@pytest.mark.parametrize(
    ("source", "settings", "kind", "message"),
    [
        (source_with({}), {"method": "mse"}, InputError, "needs an NVIDIA GPU"),
        (source_with({}), {"layers": "experts"}, InputError, "has no experts"),
        (source_with(MOE), {"layers": "mamba-moe-aggressive"}, InputError, "no Mamba"),
        (source_with(OWN_CODE), {}, UnsupportedError, "source.allow_code"),
        (source_with({"model_type": "unheard-of"}), {}, UnsupportedError, "modelopt.packages"),
        (source_with({"quantization_config": {"bits": 4}}), {}, UnsupportedError, "already quantized"),
        (source_with({"model_type": "gpt_oss"}), {}, UnsupportedError, "vLLM cannot load an NVFP4 export"),
        (source_with({"model_type": "deepseek_v3"}), {}, UnsupportedError, "needs topk_method and scoring_func"),
        (source_with({"model_type": "zamba2"}), {"kv_cache": "fp8"}, InputError, "shared attention"),
        (source_with({"model_type": "gpt2"}), {}, UnsupportedError, "transposed"),
        (source_with({"is_encoder_decoder": True}), {}, UnsupportedError, "encoder"),
    ],
)
def test_obstacles_are_known_before_any_download(source, settings, kind, message):
    error = find_obstacle("NVFP4", source, Recipe(modelopt=settings), CPU)
    assert type(error) is kind
    assert message in str(error)


def test_config_keys_that_only_vllm_needs_are_named_with_their_values():
    config = {"model_type": "lfm2", "hidden_size": 64, "block_dim": 64}
    assert 'Add "conv_dim": 64 to' in find_obstacle("FP8", source_with(config), Recipe(), CPU).next_step
    assert find_obstacle("NVFP4_GGUF", source_with(config), Recipe(), CPU) is None
    assert find_obstacle("FP8", source_with(config | {"conv_dim": 64}), Recipe(), CPU) is None


def test_obstacles_depend_on_the_gpu_variant_recipe_and_platform():
    with_gpu = CPU.model_copy(update={"gpus": (Gpu(name="H100", memory_bytes=80 << 30),)})
    mse = Recipe(modelopt={"method": "mse"})
    assert find_obstacle("NVFP4", source_with({}), mse, with_gpu) is None
    assert find_obstacle("FP8", source_with({}), mse, CPU) is None
    assert find_obstacle("NVFP4", source_with(OWN_CODE), Recipe(source={"allow_code": True}), CPU) is None
    assert find_obstacle("NVFP4", source_with(OWN_CODE | {"model_type": "laguna"}), Recipe(), CPU) is None
    intel_mac = CPU.model_copy(update={"platform": "darwin-x86_64"})
    assert "not released" in find_obstacle("FP8", source_with({}), Recipe(), intel_mac).cause


def test_awq_clip_is_refused_for_routed_experts():
    with_gpu = CPU.model_copy(update={"gpus": (Gpu(name="H100", memory_bytes=80 << 30),)})
    recipe = Recipe(modelopt={"method": "awq-clip"})
    assert "routed experts" in find_obstacle("NVFP4", source_with(MOE), recipe, with_gpu).cause
    assert find_obstacle("NVFP4", source_with({}), recipe, with_gpu) is None
    assert find_obstacle("FP8", source_with(MOE), recipe, with_gpu) is None
    with pytest.raises(InputError, match="routed experts"):
        chosen(MOE, method="awq-clip", exclude="layers.1")
    assert chosen(MOE, method="awq-clip", layers="all", exclude="experts")[1] == (MLP | MAMBA | ATTENTION) - EXPERTS


@pytest.mark.parametrize(("layers", "notes"), [(4, 1), (60, 0)])
def test_only_a_layer_too_large_for_memory_gets_a_warning(layers, notes):
    source = replace(source_with({"num_hidden_layers": layers}), files={"model.safetensors": 60 * 10**9})
    assert ["15.0 GB of weights" in note for note in list_warnings("FP8", source, Recipe(), CPU)] == [True] * notes


def test_plain_rounding_picks_the_nearest_value_of_each_format():
    weights = np.random.default_rng(0).standard_normal((64, 16), np.float32)
    grid = E4M3[np.isfinite(E4M3)]
    assert (grid.max(), grid[grid > 0].min()) == (448, 2**-9)
    assert np.array_equal(nearest_fp8(weights, 1), grid[np.abs(weights[..., None] - grid).argmin(-1)])
    codes = np.array([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]], np.uint8)
    grid = decode_nvfp4(codes, np.ones((1, 1), np.float32), 1)[0]
    assert grid.tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
    weights *= 6 / np.abs(weights).max(axis=1, keepdims=True)
    assert np.array_equal(nearest_nvfp4(weights, 1), grid[np.abs(weights[..., None] - grid).argmin(-1)])
