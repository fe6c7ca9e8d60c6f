import json

import numpy as np
import pytest

from quantship.core.errors import InputError
from quantship.pipeline.estimate.sizes import estimate_release
from quantship.pipeline.plan import make_plan
from quantship.recipe.model import SourceSettings
from quantship.source.checkpoint import prepare_checkpoint
from quantship.source.mends import open_source
from quantship.source.safetensors_file import read_tensors
from quantship.source.source import resolve_source
from quantship.source.tensors import read_shapes
from tests.support.adapters import UP, adapter_files, factors, float_tensors
from tests.support.files import checkpoint_files, write_files

WEIGHT, EMBEDDING, HEAD = "model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight", "lm_head.weight"
A, B = factors().values()


def encode(**document):
    return json.dumps(document).encode()


@pytest.fixture
def opened(hub, tmp_path):
    def make(files, base_files=None, **settings):
        hub.push("org/m", checkpoint_files() | (base_files or {}))
        return open_source(str(write_files(tmp_path / "bot", files)), SourceSettings(**settings))

    return make


def merged(store, source):
    checkpoint = prepare_checkpoint(store, source, None)
    assert read_shapes(checkpoint.on_disk) == read_shapes(source)
    tensors = read_tensors(file.path for file in checkpoint.weight_files)
    return {name: tensor.values() for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({}, 3),
        ({"use_rslora": True}, 6 / 2**0.5),
        ({"r": 9, "rank_pattern": {"up_proj": 2}, "alpha_pattern": {"mlp.*": 1}}, 0.5),
    ],
)
def test_the_scaled_product_is_added_and_rounded_once(opened, store, config, scale):
    weights = merged(store, opened(adapter_files(**config)))
    np.testing.assert_allclose(weights[WEIGHT], scale * B @ A, rtol=2**-8, atol=1e-5)
    assert weights.keys() == {WEIGHT, EMBEDDING}


@pytest.mark.parametrize("is_transposed", [False, True])
def test_dora_sets_the_norms_across_blocks_of_rows(opened, store, monkeypatch, is_transposed):
    monkeypatch.setattr("quantship.source.lora.merge._BLOCK_WEIGHTS", 256 * 7)
    module, magnitude = "base_model.model.model.embed_tokens", np.linspace(1, 2, 256 if is_transposed else 512)
    tensors = {f"{module}.lora_embedding_A": A[:, :100], f"{module}.lora_embedding_B": B[:256]}
    tensors, module = (tensors, module) if is_transposed else (factors(), UP)
    weights = merged(
        store, opened(adapter_files(tensors | {f"{module}.lora_magnitude_vector": magnitude}, use_dora=True))
    )
    norms = np.linalg.norm(weights[EMBEDDING].T if is_transposed else weights[WEIGHT], axis=1)
    np.testing.assert_allclose(norms, magnitude, rtol=2**-8)


def test_a_hub_adapter_is_planned_from_headers_with_both_downloads_and_the_merged_copy(hub):
    hub.push("org/m", checkpoint_files())
    hub.push("org/bot", adapter_files())
    plans = [make_plan(name, quants=["Q8_0"], depth="static") for name in ("org/m", "org/bot")]
    plain, adapter = map(estimate_release, plans)
    assert (adapter.parameters, plans[1].source.name, plans[1].source.base.origin) == (plain.parameters, "bot", "org/m")
    extra = sum(map(len, adapter_files().values())) + len(checkpoint_files()["model.safetensors"])
    assert adapter.disk_bytes - plain.disk_bytes == pytest.approx(extra, rel=0.01)
    assert "Merged the LoRA adapter (rank 2, alpha 6)" in plans[1].warnings()[0]
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_trained_head_with_added_tokens_is_untied(opened, store):
    head, embedding = np.full((102, 256), 2), np.ones((102, 256))
    tensors = {f"base_model.model.{HEAD}": head, f"base_model.model.{EMBEDDING}": embedding}
    source = opened(adapter_files(tensors, modules_to_save=["lm_head"]))
    weights = merged(store, source)
    assert (source.config["vocab_size"], source.config["tie_word_embeddings"]) == (102, False)
    assert (weights[HEAD] == head).all() and (weights[EMBEDDING] == embedding).all()


def test_frozen_copies_of_tied_weights_must_be_equal_unless_a_config_unties_them(opened, store):
    files = adapter_files({HEAD: np.full((100, 256), 2), EMBEDDING: np.ones((100, 256))})
    with pytest.raises(InputError, match="copies of the two differ"):
        merged(store, opened(files))
    weights = merged(store, opened(files | {"config.json": encode(tie_word_embeddings=False)}))
    assert (weights[HEAD][0, 0], weights[EMBEDDING][0, 0]) == (2, 1)


def test_the_adapters_tokenizer_replaces_the_bases_and_sets_the_end_token(opened):
    base = {"vocab.json": b"{}", "chat_template.jinja": b"old", "generation_config.json": encode(eos_token_id=0)}
    own = {
        "tokenizer.json": encode(added_tokens=[{"id": 7, "content": "<end>"}]),
        "tokenizer_config.json": encode(eos_token="<end>", chat_template="new"),
    }
    source = opened(adapter_files() | own, base)
    assert source.files.keys() == {*own, "config.json", "generation_config.json", "model.safetensors"}
    assert (source.config["eos_token_id"], source.read_json("generation_config.json")) == (7, {"eos_token_id": [7, 0]})


@pytest.mark.parametrize(
    ("own", "inline"),
    [({"chat_template.jinja": b"new"}, None), ({"tokenizer_config.json": encode(legacy=True)}, "old")],
)
def test_the_bases_template_is_used_only_if_the_adapter_has_none(opened, own, inline):
    source = opened(adapter_files() | own, {"tokenizer_config.json": encode(chat_template="old")})
    assert source.read_json("tokenizer_config.json").get("chat_template") == inline


def test_spaces_around_a_name_that_was_edited_in_are_ignored(opened):
    assert opened(adapter_files(peft_type=" lora ", base_model_name_or_path=" org/m ")).base.origin == "org/m"


def test_a_config_beside_the_adapter_gives_its_context_but_not_its_quantization(opened):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    own = encode(rope_parameters=rope, max_position_embeddings=8192, quantization_config={"load_in_4bit": True})
    source = opened(adapter_files() | {"config.json": own}, checkpoint_files(rope_theta=1e4))
    assert source.config == {
        "model_type": "llama",
        "vocab_size": 100,
        "max_position_embeddings": 8192,
        "rope_parameters": rope,
    }


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (adapter_files(peft_type="IA3"), "peft_type IA3.*\n.*merge_and_unload"),
        (adapter_files(peft_type="PREFIX_TUNING"), "cannot be merged"),
        (adapter_files(alora_invocation_tokens=[1]), "aLoRA"),
        (adapter_files(init_lora_weights="pissa_niter_4"), "also changes the base model"),
        (
            adapter_files(layer_replication=[[0, 1]], new_method=True, new_switch=False),
            "sets layer_replication, new_method,",
        ),
        (adapter_files(peft_type="LORA."), "'LORA.', which is not the name of a PEFT method"),
        (adapter_files(lora_alpha=None), "lora_alpha in adapter_config.json.*invalid"),
        (adapter_files(r=0), "r in adapter_config.json.*invalid"),
        (adapter_files(rank_pattern={"(": 2}), "not a regular expression"),
        (adapter_files(r=4), "the rank 4"),
        (adapter_files(use_dora=True), "magnitude vector"),
        (adapter_files({}), "holds no tensors"),
        (adapter_files({f"{UP}.lora_A.weight": A}), "lacks a matrix"),
        (adapter_files(factors() | {f"{UP}.lora_A.weight": []}), "is empty"),
        (adapter_files(factors() | {f"{UP}.lora_A.weight": A[:, :8]}), r"needs the shape \[512, 8\].*\n.*--base"),
        (adapter_files(factors() | {f"{UP}.lora_B.bias": B[:, 0]}), "has none to add it to"),
        (
            adapter_files({name.replace("0", "1"): each for name, each in factors().items()}),
            "no such tensor.\n.*--base",
        ),
        (adapter_files({"score.weight": A}), "adds the head score.weight"),
        (
            adapter_files({HEAD: np.ones((102, 256))}, modules_to_save=["lm_head"]),
            "100 rows, but the output head has 102",
        ),
        (adapter_files() | {"adapter_model.safetensors": b"x"}, "not a valid safetensors file"),
        (adapter_files(base_model_name_or_path=None), "names no base model.\n.*--base"),
        (adapter_files(base_model_name_or_path="/gone/m"), "the folder /gone/m.*\n.*--base"),
        (adapter_files(base_model_name_or_path="org/m-bnb-4bit"), "bitsandbytes.*\n.*16-bit original.*--base"),
        ({"adapter_config.json": b"{}"}, "no adapter_model.safetensors"),
        ({"adapter_config.json": b"{}", "adapters.safetensors": b""}, "MLX"),
    ],
)
def test_what_cannot_be_merged_is_refused_from_the_headers(opened, files, words):
    with pytest.raises(InputError, match=words):
        opened(files)


def test_a_base_with_packed_weights_is_refused_as_quantized(opened):
    packed = checkpoint_files(quantization_config={"quant_method": "gptq"})
    packed["model.safetensors"] = float_tensors({WEIGHT.replace("weight", name): [1] for name in ("qweight", "scales")})
    with pytest.raises(InputError, match=r"is quantized.*\n.*16-bit original"):
        opened(adapter_files(), packed)


def test_a_diverged_adapter_is_refused_by_the_merge(opened, store):
    with pytest.raises(InputError, match=f"NaN or infinite values in {WEIGHT}"):
        merged(store, opened(adapter_files(factors() | {f"{UP}.lora_A.weight": A * np.nan})))


def test_a_bitsandbytes_base_is_replaced_by_the_base_option(opened, hub):
    quantized = checkpoint_files(quantization_config={"quant_method": "bitsandbytes"})
    quantized["model.safetensors"] = float_tensors({WEIGHT: [0], f"{WEIGHT}.absmax": [1]})
    with pytest.raises(InputError, match=r"quantized with bitsandbytes.\n.*--base"):
        opened(adapter_files(), quantized)
    hub.push("org/original", checkpoint_files())
    assert opened(adapter_files(), quantized, base="org/original").base.origin == "org/original"


def test_an_adapters_base_is_taken_at_its_revision_or_from_a_cache_path(opened, hub):
    old = hub.push("org/m", checkpoint_files(old=True))
    for config in ({"revision": old}, {"base_model_name_or_path": f"/gone/models--org--m/snapshots/{old}"}):
        assert opened(adapter_files(**config)).base.pinned == f"org/m@{old}"


def test_only_a_local_adapter_may_name_a_local_base(opened, hub, tmp_path):
    files = adapter_files(base_model_name_or_path=str(write_files(tmp_path / "own", checkpoint_files())))
    assert opened(files).base.location == tmp_path / "own"
    hub.push("org/bot", files)
    with pytest.raises(InputError, match="not available here"):
        open_source("org/bot", SourceSettings())


def test_adapters_stack_but_not_in_a_circle(opened, hub, store, tmp_path):
    hub.push("org/sft", adapter_files())
    weights = merged(store, opened(adapter_files(base_model_name_or_path="org/sft")))
    np.testing.assert_allclose(weights[WEIGHT], 6 * B @ A, rtol=2**-7, atol=1e-5)
    with pytest.raises(InputError, match="no full model as its base"):
        opened(adapter_files(base_model_name_or_path=str(tmp_path / "bot")))


def test_an_adapter_beside_full_weights_is_ignored_or_merged_as_the_user_says(opened, store, tmp_path):
    files = checkpoint_files() | adapter_files()
    assert not merged(store, opened(files, ignore_adapter=True))[WEIGHT].any()
    assert merged(store, opened(files, base=str(tmp_path / "bot")))[WEIGHT].any()


def test_a_wrapper_that_was_saved_whole_needs_its_adapter_config(opened, store):
    tensors = {name.replace(".weight", ".default.weight"): each for name, each in factors().items()}
    tensors |= {f"{UP}.base_layer.weight": np.ones((512, 256)), f"base_model.model.{EMBEDDING}": np.ones((100, 256))}
    files = checkpoint_files() | {"model.safetensors": float_tensors(tensors)}
    with pytest.raises(InputError, match=r"PEFT wrapper.*lora_alpha"):
        opened(files)
    weights = merged(store, opened(files | {"adapter_config.json": adapter_files()["adapter_config.json"]}))
    assert weights.keys() == {WEIGHT, EMBEDDING}
    np.testing.assert_allclose(weights[WEIGHT], 1 + 3 * B @ A, atol=1e-5)


def test_an_adapter_is_no_draft_model(tmp_path):
    with pytest.raises(InputError, match="a whole model is needed"):
        resolve_source(str(write_files(tmp_path, adapter_files())), SourceSettings())
