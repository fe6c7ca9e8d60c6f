import functools
import json
import re
import stat

import pytest

from quantship.core.errors import UnsupportedError
from quantship.core.store import Store
from quantship.formats.gguf.artifact import read_contents
from quantship.formats.modelopt.build import describe_calibration
from quantship.formats.modelopt.export import read_export_contents, read_headers
from quantship.formats.modelopt.layers import native_model_types
from quantship.formats.modelopt.repack import repack
from quantship.pipeline.estimate.sizes import estimate_release
from quantship.pipeline.plan import make_plan
from quantship.source.safetensors_file import read_tensors
from tests.support.exports import MIN_TOKENS, EditableExport, make_export, narrow_corpus

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def exports(modelopt, tiny):
    return functools.cache(lambda case: make_export(case, modelopt, tiny))


def kinds_of(modules):
    return {re.sub(r"^\w+\.layers\.\d+\.|\.\d+", "", module) for module in modules}


def test_an_export_is_the_sources_files_with_other_weights(exports):
    source, export = exports("w4a4").checkpoint.folder, exports("w4a4").export
    names = {path.name for path in source.iterdir()}
    assert set(export.files) == {path.name for path in export.folder.iterdir()} == names | {"hf_quant_config.json"}
    for name in names - {"config.json", "model.safetensors"}:
        assert (export.folder / name).read_bytes() == (source / name).read_bytes()
    config = json.loads((export.folder / "config.json").read_text())
    assert config.pop("quantization_config")["quant_algo"] == "NVFP4"
    assert config == json.loads((source / "config.json").read_text())
    assert {stat.S_IMODE(file.path.stat().st_mode) for file in export.files.values()} == {0o644}
    assert not any(str(source.parent).encode() in file.path.read_bytes() for file in export.files.values())


def test_mtp_survives_a_quantization_of_all_layers(exports):
    tensors = read_headers(exports("w4a4").export).tensors
    assert {t.dtype for name, t in tensors.items() if name.startswith("mtp.") and "weight" in name} == {"BF16"}
    assert not any(name.startswith("mtp.") and name.endswith("_scale") for name in tensors)


def test_the_default_for_a_mamba_moe_keeps_mamba_and_attention(exports):
    export = exports("capped").export
    assert describe_calibration(export)["preset"] == "mamba-moe-conservative"
    assert kinds_of(read_headers(export).quantized) == {
        f"mixer.{experts}.{part}_proj" for experts in ("experts", "shared_experts") for part in ("up", "down")
    }


def test_exclusions_use_the_sources_names_and_cover_a_whole_fused_layer(exports):
    assert {module.split(".")[2] for module in read_headers(exports("w4a4").export).quantized} == {"0", "1", "2"}
    quantized = read_headers(exports("w4a16").export).quantized
    for layer, parts in ((3, "go"), (2, "gkoqv")):
        assert sorted(module[-6] for module in quantized if f".{layer}.self_attn" in module) == list(parts)
    assert "mlp.shared_expert.up_proj" in kinds_of(quantized)


def test_excluding_layer_1_leaves_layer_10_quantized(exports):
    layers = {int(module.split(".")[2]) for module in read_headers(exports("w4a16").export).quantized}
    assert layers == set(range(11)) - {1}


@pytest.mark.parametrize("case", ["w4a4", "w4a16"])
def test_f32_tensors_keep_their_type_and_their_bytes(exports, case):
    source = read_tensors([exports(case).checkpoint.folder / "model.safetensors"])
    wide = {name: tensor.stored().tobytes() for name, tensor in source.items() if tensor.dtype == "F32"}
    exported = read_headers(exports(case).export).tensors
    assert wide
    assert {name: exported[name].stored().tobytes() for name in wide} == wide


def test_an_mtp_head_in_a_file_of_its_own_survives(exports, tiny):
    file = exports("w4a16").export.files["mtp.safetensors"]
    assert file.path.read_bytes() == (tiny["deep-laguna"] / "mtp.safetensors").read_bytes()


def test_w4a16_has_no_input_scales_and_runs_no_text(exports):
    export = exports("w4a16").export
    assert read_export_contents(export).scheme == "W4A16"
    assert not any(name.endswith("input_scale") for name in read_headers(export).tensors)
    assert describe_calibration(export)["tokens"] == 0


def test_an_fp8_kv_cache_is_declared_only_when_asked_for(exports):
    assert [read_export_contents(exports(case).export).kv_cache for case in ("w4a4", "capped")] == ["fp8", None]
    assert read_headers(exports("w4a4").export).tensors["backbone.layers.2.mixer.k_proj.k_scale"].values() > 0


def test_an_fp8_export_includes_the_models_custom_code(exports):
    export = exports("fp8").export
    contents = read_export_contents(export)
    assert (contents.scheme, round(contents.layer_bits_per_weight), contents.is_moe) == ("W8A8", 8, False)
    assert "modeling_decilm.py" in export.files
    assert describe_calibration(export)["tokens"] == MIN_TOKENS


def test_calibration_goes_on_until_every_expert_is_reached_and_no_further(exports, modelopt, tiny):
    corpus = narrow_corpus(Store(tiny["laguna"].parent / "home"), modelopt, tiny)
    assert (corpus.calibration.chunks, corpus.extended_calibration.chunks) == (2, 16)
    assert corpus.extended_calibration.file.path.read_text().startswith(corpus.calibration.file.path.read_text())
    facts = describe_calibration(exports("w4a4").export)
    assert facts["experts_reached"] == facts["experts"] == 8
    assert 4 * 512 < facts["tokens"] < 16 * 512


def test_calibration_stops_at_the_token_limit_and_counts_unreached_experts(exports):
    facts = describe_calibration(exports("capped").export)
    assert facts["tokens"] == 3 * 512
    assert 0 < facts["experts_reached"] < facts["experts"] == 16
    assert facts["forced_experts"] >= 16 - facts["experts_reached"]


@pytest.fixture(scope="module")
def repacked(exports, llama, tmp_path_factory):
    """Repack an export with custom code, which llama.cpp's converter would trust for this architecture."""
    folder = tmp_path_factory.mktemp("repack")
    copy, trace = EditableExport(exports("capped").export, folder / "copy"), folder / "ran"
    (copy.folder / "own.py").write_text(f"open({str(trace)!r}, 'w')")
    copy.edit_json("config.json", lambda config: config.update(auto_map={"AutoConfig": "own.Config"}))
    return repack(Store(folder / "home"), llama, copy.export(), allow_code=False), trace


def test_the_repack_runs_none_of_the_folders_code(repacked):
    assert not repacked[1].exists()


def test_the_repack_keeps_four_bits_and_both_sizes_are_as_planned(exports, repacked, tiny):
    export, artifact = exports("capped").export, repacked[0]
    assert (artifact.variant, artifact.path.name) == ("NVFP4_GGUF", "tiny-nemotron-h-NVFP4.gguf")
    contents = read_export_contents(export)
    assert read_contents(artifact).type_shares["NVFP4"] == pytest.approx(contents.type_shares["NVFP4"], rel=0.01)
    plan = estimate_release(make_plan(str(tiny["nemotron-h"]), quants=["NVFP4", "NVFP4_GGUF"]))
    assert plan.parameters == contents.parameters
    sizes = [variant.size_bytes for variant in plan.variants]
    assert sizes == pytest.approx([export.size_bytes, artifact.size_bytes], rel=0.02)


def test_a_repack_that_llama_cpp_would_get_wrong_is_refused(exports, store, llama, tmp_path):
    copy = EditableExport(exports("w4a16").export, tmp_path / "copy")
    copy.edit_json("config.json", lambda config: config.update(architectures=["DeciLMForCausalLM"]))
    with pytest.raises(UnsupportedError, match="wrong order"):
        repack(store, llama, copy.export(), allow_code=False)
    name = "model.layers.0.mlp.down_proj.weight"
    copy.tensors[name] = ("U8", copy[name][:, :48])
    copy.save_tensors()
    with pytest.raises(UnsupportedError, match="down_proj has 96"):
        repack(store, llama, copy.export(), allow_code=False)


def test_the_list_of_model_types_is_that_of_the_locked_transformers(modelopt):
    (path,) = modelopt.python.parent.parent.glob("lib/*/site-packages/transformers/models/auto/modeling_auto.py")
    kinds = "CAUSAL_LM|IMAGE_TEXT_TO_TEXT|MULTIMODAL_LM"
    tables = re.findall(rf"^MODEL_FOR_(?:{kinds})_MAPPING_NAMES = (.*?)^\)", path.read_text(), re.MULTILINE | re.DOTALL)
    assert native_model_types() == set(re.findall(r'\(\s*"([^"]+)",', "".join(tables)))
