import json

import pytest

from quantship.api.source_entry import SourceEntry
from quantship.recipe.model import SourceSettings
from quantship.source.checkpoint import fetch_checkpoint, mend_checkpoint
from quantship.source.mends import open_source
from quantship.source.safetensors_file import read_tensors
from quantship.source.tensors import read_shapes
from tests.support.files import checkpoint_files, safetensors, write_files

SHAPES = {"model.embed_tokens.weight": (100, 8), "model.layers.0.mlp.up_proj.weight": (16, 8)}


@pytest.fixture(params=["folder", "Hub"])
def mended(request, hub, store, tmp_path):
    def make(files):
        hub.push("org/m", files)
        source = open_source(
            "org/m" if request.param == "Hub" else str(write_files(tmp_path / "m", files)), SourceSettings()
        )
        return source, mend_checkpoint(store, fetch_checkpoint(store, source), source)

    return make


@pytest.mark.parametrize("wrapper", ["_orig_mod.model.", "module._orig_mod.model.", "model._orig_mod."])
def test_a_wrappers_name_is_removed_from_the_plan_and_from_the_shards(mended, wrapper):
    shards = {f"model-0000{n}-of-00002.safetensors": name for n, name in enumerate(SHAPES, 1)}
    files = {shard: safetensors({name.replace("model.", wrapper): SHAPES[name]}) for shard, name in shards.items()}
    index = {"weight_map": {name.replace("model.", wrapper): shard for shard, name in shards.items()}}
    files = checkpoint_files() | files | {"model.safetensors.index.json": json.dumps(index).encode()}
    del files["model.safetensors"]
    source, checkpoint = mended(files)
    assert read_shapes(source) == read_shapes(checkpoint.on_disk) == SHAPES
    assert read_tensors(map(checkpoint.path, shards)).keys() == SHAPES.keys()
    assert (
        json.loads(checkpoint.path("model.safetensors.index.json").read_bytes())["weight_map"].keys() == SHAPES.keys()
    )


def test_a_stale_quantization_config_is_removed_and_the_manifest_keeps_the_given_files(mended):
    files = checkpoint_files(quantization_config={"quant_method": "bitsandbytes"})
    source, checkpoint = mended(files)
    for config in (source.config, checkpoint.source.config, json.loads(checkpoint.path("config.json").read_bytes())):
        assert "quantization_config" not in config
    entry = SourceEntry.of_checkpoint(checkpoint)
    assert {file.path: file.size_bytes for file in entry.files}["config.json"] == len(files["config.json"])
    assert "quantization_config" in entry.mends[0]


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_head_is_untied_only_if_it_differs_from_the_embedding(mended, is_trained):
    weights = safetensors(SHAPES | {"lm_head.weight": (100, 8)})
    files = checkpoint_files(tie_word_embeddings=True) | {"model.safetensors": weights[:-1] + bytes([is_trained])}
    assert mended(files)[0].config["tie_word_embeddings"] is not is_trained


@pytest.mark.parametrize("has_scales", [False, True])
def test_experts_saved_under_mxfp4s_names_are_renamed_only_if_they_are_unpacked(mended, has_scales):
    stem = "model.layers.0.mlp.experts.down_proj"
    experts = {f"{stem}_blocks": (2, 16, 8)} | ({f"{stem}_scales": (2, 16)} if has_scales else {})
    _, checkpoint = mended(checkpoint_files() | {"model.safetensors": safetensors(SHAPES | experts)})
    assert read_shapes(checkpoint.on_disk) == SHAPES | (experts if has_scales else {stem: (2, 16, 8)})


def test_a_sound_source_is_left_alone(mended):
    source, checkpoint = mended(checkpoint_files())
    assert (source.mends, checkpoint.rewritten) == ((), {})
