import pytest

from quantship.memory.layout import layers_of
from tests.memory.ultra import write_source
from tests.support.fake_release import run_cli

WIDTH, WIDE, VOCABULARY, LAYERS = 6144, 24576, 32000, 40
CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": WIDE,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 48,
    "num_key_value_heads": 4,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 131072,
}
MLP = {"mlp.gate_proj": (WIDE, WIDTH), "mlp.up_proj": (WIDE, WIDTH), "mlp.down_proj": (WIDTH, WIDE)}
ATTENTION = {f"self_attn.{name}_proj": (WIDTH if name in "qo" else 512, WIDTH) for name in "qkvo"}
SHAPES = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (VOCABULARY, WIDTH)) | {
    f"model.layers.{index}.{name}.weight": shape for index in range(LAYERS) for name, shape in (MLP | ATTENTION).items()
}
PARAMETERS = sum(rows * columns for rows, columns in SHAPES.values())
MLP_PARAMETERS = 3 * LAYERS * WIDE * WIDTH
TOKEN_BYTES = LAYERS * 2 * 512 * 2


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path / "m", CONFIG, SHAPES)


def fit(*arguments):
    return run_cli("fit", *arguments, "--context", 4096, "--json").document


def test_only_sizes_that_divide_the_heads_are_valid_and_the_largest_is_taken(source):
    document = fit(source, "--engine", "vllm", "--gpus", "5x20GiB")
    assert (document["tensor_parallel_sizes"], document["tensor_parallel_sizes_that_fit"]) == ([1, 2, 4, 8], [4])
    assert document["args"][:4] == ["--tensor-parallel-size", "4", "--max-model-len", "4096"]
    assert [device["weights_bytes"] for device in document["devices"]] == [PARAMETERS // 2] * 4 + [0]
    assert document["kv_cache_bytes"] == 4096 * TOKEN_BYTES


def test_each_gpu_keeps_a_whole_kv_head(source):
    devices = fit(source, "--engine", "vllm", "--gpus", "8x24GiB")["devices"]
    assert sum(device["kv_cache_bytes"] for device in devices) == 2 * 4096 * TOKEN_BYTES


def test_pipeline_stages_are_used_where_no_tensor_parallel_size_fits(source):
    document = fit(source, "--engine", "vllm", "--gpus", "3x20GiB")
    assert document["args"][:4] == ["--tensor-parallel-size", "1", "--pipeline-parallel-size", "3"]
    assert [device["layers"] for device in document["devices"]] == [13, 14, 13]
    assert not fit(source, "--engine", "vllm", "--gpus", "2x16GiB")["fits"]


def test_an_export_is_sized_alike_from_its_source_and_from_its_folder(source, tmp_path):
    shapes, types = dict(SHAPES), {}
    for name, (rows, columns) in SHAPES.items():
        if ".mlp." in name:
            shapes |= {name: (rows, columns // 2), f"{name}_scale": (rows, columns // 16), f"{name}_scale_2": ()}
            types |= {name: "U8", f"{name}_scale": "F8_E4M3", f"{name}_scale_2": "F32"}
    shapes["model.layers.0.self_attn.k_proj.k_scale"] = ()
    predicted = fit(source, "--quant", "nvfp4", "--gpus", "h100")
    found = fit(write_source(tmp_path / "export", CONFIG, shapes, types), "--gpus", "h100")
    assert predicted["weights_bytes"] == 2 * (PARAMETERS - MLP_PARAMETERS) + MLP_PARAMETERS * 4.5 / 8
    assert found["weights_bytes"] == pytest.approx(predicted["weights_bytes"], abs=1000)
    assert (found["variant"], found["parameters"], predicted["parameters"]) == ("NVFP4", PARAMETERS, PARAMETERS)
    assert 2 * found["kv_cache_bytes"] == predicted["kv_cache_bytes"]
    assert "already quantized" in fit(tmp_path / "export", "--quant", "FP8")["errors"][0]["message"]


def test_a_hub_repo_needs_no_weights(source, hub):
    hub.push("org/m", {path.name: path.read_bytes() for path in source.iterdir()})
    assert fit("org/m", "--quant", "FP8", "--gpus", "h100") == fit(source, "--quant", "FP8", "--gpus", "h100")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"sliding_window": 512, "use_sliding_window": False}, "AAAA"),
        ({"sliding_window": 512}, "wwww"),
        ({"sliding_window": 512, "model_type": "gemma2"}, "wAwA"),
        ({"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 128}, "rA"),
        ({"hybrid_override_pattern": "ME*-", "ssm_state_size": 128}, "r.A."),
        ({"num_attention_heads": "many"}, ""),
    ],
)
def test_each_layers_attention_kind_is_read_from_the_config(config, expected):
    def kind(layer):
        if layer.attention:
            return "w" if layer.attention.window_tokens else "A"
        return "r" if layer.recurrence else "."

    assert "".join(map(kind, layers_of(CONFIG | {"num_hidden_layers": 4} | config))) == expected
