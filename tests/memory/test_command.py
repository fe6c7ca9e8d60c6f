import pytest

from quantship.core.machine import Gpu, Machine
from quantship.core.units import GIB, MIB
from quantship.memory.layout import layers_of
from quantship.memory.split import gpus_of, parse_gpus
from tests.memory import ultra
from tests.memory.headers import transformer, uniform, write_header
from tests.support.fake_release import run_cli


def fit(*arguments):
    return run_cli("fit", *arguments, "--json")


@pytest.fixture
def model(tmp_path):
    """Eight layers of 1.1 MiB, in a file that is only its header."""
    return write_header(tmp_path / "m-F16.gguf", "llama", *uniform(8, context=32768), sparse=False)


@pytest.mark.parametrize(
    ("text", "gib"),
    [
        ("8x24GiB", [24] * 8),
        ("24GB", [24]),
        ("24 GiB", [24]),
        ("2 X 24g, 1x16GiB", [24, 24, 16]),
        ("512MiB,1.5GiB", [0.5, 1.5]),
        ("4xh100", [81559 / 1024] * 4),
        ("RTX 5090,2x3090", [32607 / 1024, 24, 24]),
        ("cpu", []),
    ],
)
def test_gpus_are_given_by_size_or_by_model(text, gib):
    assert [device.memory_bytes / GIB for device in parse_gpus(text)] == gib


def test_a_gpu_without_dedicated_memory_uses_host_memory():
    gpus = (Gpu(name="NVIDIA GB10", memory_bytes=None),)
    (device,) = gpus_of(Machine(platform="linux-aarch64", cpu="any", cores=2, memory_bytes=119 * GIB, gpus=gpus))
    assert (device.memory_bytes, device.is_unified) == (119 * GIB, True)


def test_a_model_that_fits_gets_its_split_and_its_arguments(model):
    result = fit(model, "--gpus", "2x1GiB", "--context", 4096, "--parallel", 2, "--cache-type", "q8_0")
    document = result.document
    assert (result.status, document["fits"], document["largest_context"]) == (0, True, 32768)
    assert document["kv_cache_bytes"] == 8 * 2 * 4096 * 2 * 4 * 34
    assert [device["layers"] for device in document["devices"]] == [4, 4]
    assert [layer["device"] for layer in document["layers"]] == [0] * 4 + [1] * 4
    assert " ".join(document["args"]) == "-ngl 9 -ts 4,5 -c 8192 -np 2 -ctk q8_0 -ctv q8_0"


def test_a_model_that_does_not_fit_exits_with_1_and_the_best_partial_offload(model):
    arguments = (model, "--gpus", "100MiB", "--context", 32768)
    result = fit(*arguments)
    document, (gpu,) = result.document, result.document["devices"]
    assert (result.status, document["fits"]) == (1, False)
    assert 0 < gpu["layers"] == 8 - document["host"]["layers"] < 8
    assert gpu["bytes"] <= gpu["room_bytes"] < 100 * MIB
    assert document["args"][:2] == ["-ngl", str(gpu["layers"] + 1)]
    assert fit(model, "--gpus", "100MiB", "--context", document["largest_context"]).status == 0
    printed = run_cli("fit", *arguments, "--layers").stdout
    assert "The model does not fit" in printed
    assert " ".join(document["args"]) in printed


def test_without_gpus_the_capacity_is_main_memory(model):
    document = fit(model, "--gpus", "cpu").document
    assert (document["fits"], document["devices"], document["host"]["layers"]) == (True, [], 8)


def test_a_split_gguf_is_read_from_any_of_its_parts(model, tmp_path):
    metadata, shapes = uniform(8, context=32768)
    names = list(shapes)
    for number, part in enumerate((names[:20], names[20:])):
        own = (metadata if not number else {}) | {"split.no": number, "split.count": 2}
        path = tmp_path / f"m-0000{number + 1}-of-00002.gguf"
        write_header(path, "llama", own, {name: shapes[name] for name in part}, sparse=False)
    assert fit(path, "--gpus", "1GiB").document == fit(model, "--gpus", "1GiB").document


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--context", 32769], "exceeds the 32,768"),
        (["--gpus", "24"], "neither a size with a unit"),
        (["--gpus", "2xh10"], "Did you mean h100?"),
        (["--gpus", "0x24GiB"], "between 1 and"),
        (["--gpus", "0GiB"], "a GPU with no memory: 0gib"),
        (["--gpus", ""], "names nothing"),
        (["--gpus", "17x24GiB"], "at most 16"),
        (["--reserve", "lots"], "is not a valid size"),
        (["--cache-type", "q3"], "no KV cache type q3"),
        (["--quant", "Q4_K_X"], "no quantization type"),
        (["--quant", "NVFP4"], "is made from a checkpoint"),
    ],
)
def test_an_impossible_request_exits_with_2_and_says_why(model, arguments, message):
    result = fit(model, *arguments)
    assert (result.status, result.document["fits"], message in result.stderr) == (2, False, True), result.stderr


def test_a_file_that_is_not_a_model_exits_with_2(model, tmp_path):
    model.write_bytes(model.read_bytes()[:300])
    (tmp_path / "notes.txt").write_text("notes")
    expected = {
        model: "cut short",
        "absent.gguf": "Cannot read",
        tmp_path / "notes.txt": "not a GGUF",
        tmp_path: "Pass one",
    }
    for path, message in expected.items():
        result = fit(path)
        assert (result.status, message in result.stderr) == (2, True), result.stderr


@ultra.needs_shapes
def test_nemotron_ultra_has_the_parameters_and_the_cache_that_llama_cpp_reported(tmp_path):
    reported = ultra.facts()["reported"]
    for model in ([ultra.as_gguf(tmp_path / "u.gguf")], [ultra.as_source(tmp_path / "u"), "--engine", "vllm"]):
        document = fit(*model, "--gpus", "8xh100", "--context", 4096).document
        assert round(document["parameters"] / 1e9, 2) == reported["parameters_billion"]
        assert document["kv_cache_bytes"] == reported["f16_kv_cache_mib_at_4096"] * MIB
        assert (document["fits"], document["tensor_parallel_sizes"]) == (True, [1, 2, 4, 8])


@ultra.needs_shapes
def test_unified_memory_that_is_too_small_gets_no_partial_offload(tmp_path):
    result = fit(ultra.as_gguf(tmp_path / "u.gguf"), "--gpus", "dgx-spark")
    assert (result.status, result.document["args"]) == (1, [])


def test_a_quantized_cache_is_refused_unless_the_head_size_is_a_multiple_of_its_block(tmp_path):
    shapes = transformer([4], [4], [64], width=320, head=80, vocabulary=64, context=2048)
    result = fit(write_header(tmp_path / "m.gguf", "llama", *shapes, sparse=False), "--cache-type", "q8_0")
    assert (result.status, "heads of 80" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("config", "kv_heads", "states"),
    [
        ({"model_type": "bamba", "attn_layer_indices": [1]}, [0, 16], [True, False]),
        ({"model_type": "zamba2", "layers_block_type": ["mamba", "hybrid"]}, [0, 16], [True, True]),
        ({"new_decoder_architecture": True, "multi_query": True, "num_kv_heads": 8}, [8, 8], [False, False]),
    ],
)
def test_a_config_tells_which_layers_attend_and_which_keep_a_state(config, kv_heads, states):
    layers = layers_of({"hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 2} | config)
    assert [layer.attention.kv_heads if layer.attention else 0 for layer in layers] == kv_heads
    assert [bool(layer.recurrence) for layer in layers] == states
