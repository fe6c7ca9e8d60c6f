"""tuned:NVFP4: its goals and plan on headers alone, and real exports of a tiny mixture of experts."""

import re
from dataclasses import replace

import pytest

from quantship.api.formats import Context
from quantship.core.errors import InputError
from quantship.core.store import Store
from quantship.formats.gguf.artifact import read_contents
from quantship.formats.modelopt.export import open_export, read_export_contents, read_headers
from quantship.formats.modelopt.format import CHECKPOINT
from quantship.formats.modelopt.layers import get_fusion_group
from quantship.formats.modelopt.tuned import choose_layers_to_exclude, choose_layout
from quantship.manifest.repo_kinds import format_of_kind, kind_of_variant
from quantship.pipeline.estimate.sizes import estimate_release
from quantship.pipeline.plan import make_plan
from quantship.recipe.model import Recipe
from quantship.recipe.variants import canonical_name
from quantship.source.checkpoint import fetch_checkpoint
from quantship.source.source import resolve_source
from tests.support.exports import EditableExport, narrow_corpus
from tests.support.files import checkpoint_files, safetensors, write_files

TUNED = "tuned:NVFP4"


@pytest.fixture
def source(tmp_path):
    shapes = {"model.embed_tokens.weight": [64, 1024]}
    for layer in range(4):
        for name in ("self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"):
            shapes[f"model.layers.{layer}.{name}.weight"] = [1024, 1024]
    config = {"hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 8, "intermediate_size": 1024}
    write_files(tmp_path / "m", checkpoint_files(**config, vocab_size=64) | {"model.safetensors": safetensors(shapes)})
    return str(tmp_path / "m")


@pytest.mark.parametrize(
    ("typed", "name", "kind"),
    [
        ("Tuned:nvfp4", TUNED, "NVFP4-tuned"),
        ("tuned:nvfp4:3.5 gib", f"{TUNED}:3.5GiB", "NVFP4-tuned-3.5GiB"),
        ("tuned:NVFP4@6BPW", f"{TUNED}:6bpw", "NVFP4-tuned-6bpw"),
    ],
)
def test_each_goal_has_one_name_and_a_repo_of_its_own(typed, name, kind):
    assert (canonical_name(typed), canonical_name(name), kind_of_variant(name)) == (name, name, kind)
    assert format_of_kind(kind) is CHECKPOINT


def test_the_plan_gives_each_goals_size_and_the_time_to_tune(source):
    plan = estimate_release(make_plan(source, quants=["NVFP4", TUNED, f"{TUNED}:10MB", f"{TUNED}:6bpw"]))
    stock, same, by_size, by_bits = plan.variants
    assert [same.size_bytes, by_size.size_bytes] == pytest.approx([stock.size_bytes, 1e7], rel=0.002)
    assert (by_bits.bits_per_weight, "tune" in plan.hours_by_stage) == (pytest.approx(6), True)


@pytest.mark.parametrize("goal", ["", "Q4_K_M", "kld=0.1", "12"])
def test_a_goal_that_is_no_size_is_refused(source, goal):
    with pytest.raises(InputError, match="not a valid tuning goal for NVFP4"):
        make_plan(source, quants=[f"{TUNED}:{goal}"])


@pytest.mark.parametrize("goal", ["1MB", "4bpw"])
def test_the_smallest_size_that_a_refusal_suggests_is_accepted(source, goal):
    with pytest.raises(InputError, match="cannot be reached") as refusal:
        estimate_release(make_plan(source, quants=[f"{TUNED}:{goal}"]))
    offer = re.search(r"Ask for (\S+) or more", refusal.value.next_step)[1]
    assert estimate_release(make_plan(source, quants=[offer])).variants[0].bits_per_weight == pytest.approx(
        4.6, abs=0.1
    )


@pytest.fixture(scope="module")
def context(modelopt, tiny):
    store, recipe = Store(tiny["laguna"].parent / "home"), Recipe(variants=[TUNED])
    corpus = narrow_corpus(store, modelopt, tiny)
    prose, short = (
        replace(corpus.extended_calibration, chunks=6),
        replace(corpus.evaluation, chunks=2, chunk_tokens=128),
    )
    checkpoint = fetch_checkpoint(store, resolve_source(str(tiny["laguna"]), recipe.source))
    return Context(store, recipe, checkpoint, replace(corpus, calibration=prose, evaluation=short))


@pytest.fixture(scope="module")
def tuned(context):
    return CHECKPOINT.build(TUNED, context)


@pytest.mark.real
def test_a_tuned_export_mixes_schemes_within_the_stock_size_and_passes_the_audit(context, tuned, tiny):
    contents, stock = (
        read_export_contents(tuned.artifact),
        estimate_release(make_plan(str(tiny["laguna"]), quants=["NVFP4"])),
    )
    assert {"NVFP4", "FP8"} <= contents.type_shares.keys()
    assert contents.bits_per_weight <= stock.variants[0].bits_per_weight
    assert (tuned.notes, list(CHECKPOINT.inspect(tuned.artifact, context).findings)) == ([], [])


@pytest.mark.real
def test_the_mixed_folder_opens_as_any_others(context, tuned):
    opened = open_export(context.store.home, tuned.artifact.folder)
    assert (opened.variant, CHECKPOINT.inspect(opened, context, is_ours=False).passed) == ("NVFP4", True)


@pytest.mark.real
def test_a_layer_that_is_declared_in_another_scheme_is_rejected(context, tuned, tmp_path):
    copy, layers = EditableExport(tuned.artifact, tmp_path / "copy"), read_headers(tuned.artifact).declared.layers
    module = next(name for name, scheme in layers.items() if scheme == "W8A8")
    for file, key in (("config.json", "quantization_config"), ("hf_quant_config.json", "quantization")):
        copy.edit_json(file, lambda config, key=key: config[key]["quantized_layers"][module].update(quant_algo="NVFP4"))
    findings = CHECKPOINT.inspect(copy.export(), context).findings
    assert any("does not match the declared scheme" in each.message and module in each.message for each in findings)


@pytest.mark.real
@pytest.mark.long
def test_a_tuned_export_is_repacked_and_beats_plain_rounding_of_its_layout(context, tuned, modelopt, llama):
    assert "NVFP4" in read_contents(CHECKPOINT.make_proxy(tuned.artifact, context)).type_shares
    emulation = CHECKPOINT.make_emulator(tuned.artifact, context)(modelopt, None)
    assert emulation.fidelity.kld < emulation.control.kld


@pytest.mark.real
def test_more_bytes_leave_more_layers_unquantized_but_never_all(context, modelopt):
    layouts = [choose_layout(context, modelopt, TUNED, more)[0] for more in (0, 10**9)]
    assert len(layouts[0]) > len(layouts[1])
    assert len(set(map(get_fusion_group, layouts[1]))) == 1


@pytest.mark.real
@pytest.mark.long
def test_a_repair_without_tuning_never_excludes_every_layer(context, modelopt):
    spared = choose_layers_to_exclude(context, modelopt, "NVFP4", 10**9)
    assert (len(spared), all(name.endswith(".experts") for name in spared)) == (2, True)
