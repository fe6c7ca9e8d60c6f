import pytest

from quantship.core.errors import BadArtifactError
from quantship.core.units import GIB
from quantship.formats.gguf.memory import read_artifact_layout
from quantship.memory.layout import Workload
from quantship.memory.split import place_layers
from tests.memory.headers import layout_from, transformer, uniform, write_header
from tests.support.files import as_artifact

TOKEN_BYTES = 2 * 2 * 64 * 2  # keys and values of two heads, in one layer


def cells(layout, load):
    return [layer.kv_cache_bytes(load) // TOKEN_BYTES for layer in layout.loaded_layers(load)]


def test_layers_without_attention_have_no_cache_and_empty_ones_no_weights(tmp_path):
    layout = layout_from(tmp_path, "deci", *transformer([4, 0, 0, 0], [2, 0, 0, 0], [512, 1024, 0, 0]))
    assert cells(layout, Workload(1000)) == [1024, 0, 0, 0]
    assert [layer.weights_bytes for layer in layout.layers[1:]] == [3 * 1024 * 256 * 2 + 256 * 4, 0, 0]
    assert layout.context_tokens == 131072


def test_the_cache_grows_with_slots_and_shrinks_with_its_type(tmp_path):
    layout = layout_from(tmp_path, "llama", *uniform(1))
    assert cells(layout, Workload(300, slots=3)) == [3 * 512]
    assert layout.kv_cache_bytes(Workload(256, cache_type_k="q8_0", cache_type_v="q4_0")) == 256 * 4 * (34 + 18)


def test_a_gpu_needs_room_for_an_f16_copy_of_one_layers_quantized_cache(tmp_path):
    layout = layout_from(tmp_path, "llama", *uniform(4))
    plain, keys, both = (
        place_layers(layout, Workload(8192, slots=3, cache_type_k=k, cache_type_v=v), [24 * GIB])
        for k, v in (("f16", "f16"), ("q8_0", "f16"), ("q8_0", "q8_0"))
    )
    more = [each.devices[0].compute_bytes - plain.devices[0].compute_bytes for each in (keys, both)]
    assert more == [3 * 8192 * TOKEN_BYTES // 2, 3 * 8192 * TOKEN_BYTES]
    assert both.host.compute_bytes == plain.host.compute_bytes


@pytest.mark.parametrize(
    ("architecture", "more", "expected"),
    [
        ("gemma3", {}, "sssssF"),
        ("gemma3", {"attention.sliding_window_pattern": 3}, "ssFssF"),
        ("gpt-oss", {}, "sFsFsF"),
        ("laguna", {}, "FsssFs"),
        ("new", {"attention.sliding_window_pattern": [True, True, False, False, True, False]}, "ssFFsF"),
        ("phi3", {}, "FFFFFF"),
    ],
)
def test_a_sliding_layer_keeps_its_window_and_a_batch(tmp_path, architecture, more, expected):
    metadata, shapes = uniform(6)
    layout = layout_from(tmp_path, architecture, metadata | {"attention.sliding_window": 128} | more, shapes)
    assert cells(layout, Workload(8192)) == [768 if kind == "s" else 8192 for kind in expected]
    assert set(cells(layout, Workload(512))) == {512}


def test_latent_attention_caches_no_values(tmp_path):
    metadata, shapes = transformer([4], [1], [512])
    sizes = {"attention.key_length": 576, "attention.value_length": 512, "attention.key_length_mla": 192}
    assert layout_from(tmp_path, "deepseek2", metadata | sizes, shapes).kv_cache_bytes(Workload(256)) == 256 * 576 * 2


def test_a_recurrent_layer_has_a_state_for_each_slot_and_no_cache(tmp_path):
    metadata, shapes = uniform(2)
    metadata |= {"ssm.conv_kernel": 4, "ssm.inner_size": 512, "ssm.state_size": 16, "ssm.group_count": 2}
    layout = layout_from(tmp_path, "qwen3next", metadata, shapes | {"blk.0.ssm_out.weight": (512, 256)})
    assert cells(layout, Workload(256)) == [0, 256]
    assert layout.state_bytes(Workload(9999, slots=2)) == 2 * 4 * (3 * (512 + 64) + 16 * 512)


def test_an_mtp_layer_counts_as_a_layer_but_takes_no_memory_unless_it_drafts(tmp_path):
    metadata, shapes = uniform(3)
    layout = layout_from(tmp_path, "glm4moe", metadata | {"nextn_predict_layers": 1}, shapes)
    idle, drafting = (place_layers(layout, Workload(256, mtp=mtp), [GIB]) for mtp in (False, True))
    assert idle.args == ["-ngl", "4"]
    assert drafting.devices[0].weights_bytes - idle.devices[0].weights_bytes == layout.layers[2].weights_bytes
    assert cells(layout, Workload(256)) == [256, 256, 0]


def test_a_tied_embedding_is_copied_to_a_gpu_and_not_on_the_host(tmp_path):
    layout = layout_from(tmp_path, "llama", *uniform(2, tied=True))
    on_gpu = place_layers(layout, Workload(256), [GIB])
    assert on_gpu.host.weights_bytes == 256 * 1024 * 2
    assert (
        on_gpu.devices[0].weights_bytes
        == place_layers(layout, Workload(256), []).host.weights_bytes
        == layout.weights_bytes
    )


@pytest.mark.parametrize("value", ["text", -3, 0, 2**32 - 1, 1.5, True, [1], ["a"], [0.5]])
def test_any_metadata_gives_a_layout_that_can_be_placed(tmp_path, value):
    metadata, shapes = uniform(2)
    others = ("attention.sliding_window", "attention.sliding_window_pattern", "nextn_predict_layers", "ssm.inner_size")
    for key in (*metadata, *others):
        layout = read_artifact_layout(
            as_artifact(write_header(tmp_path / "m.gguf", "gemma3", metadata | {key: value}, shapes))
        )
        assert len(layout.layers) == 2
        assert place_layers(layout, Workload(512), [GIB, GIB]).has_room


def test_a_file_that_is_cut_short_is_a_bad_artifact(tmp_path):
    with pytest.raises(BadArtifactError, match="cut short"):
        read_artifact_layout(as_artifact(write_header(tmp_path / "m.gguf", "llama", *uniform(2), sparse=False)))
