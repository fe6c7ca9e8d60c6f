import json
import shutil

import pytest
import yaml

from quantship.api.artifact import Artifact
from quantship.api.engines import Engine
from quantship.api.estimates import CpuSpeed, FileSize
from quantship.api.formats import Format, VariantSpec
from quantship.core.errors import InputError
from quantship.core.machine import Gpu, Machine
from quantship.core.progress import Stage
from quantship.formats.gguf.format import GGUF
from quantship.pipeline.estimate import disk, sizes
from quantship.pipeline.estimate.sizes import estimate_release
from quantship.pipeline.plan import make_plan
from quantship.recipe.gate import GateSettings
from quantship.registry import ENGINES, FORMATS
from quantship.serving.server import Traits
from quantship.stages.behaviour.asking import count_thinking_replies
from tests.support.fake_release import run_cli
from tests.support.files import checkpoint_files, safetensors, write_files

CPU = Machine(platform="linux-x86_64", cpu="any", cores=2, memory_bytes=1 << 35, gpus=())
MLP = {f"model.layers.{n}.mlp.up_proj.weight": [4096, 4096] for n in range(8)}


@pytest.fixture
def estimate(hub, tmp_path, monkeypatch):
    hub.push("org/m", checkpoint_files())

    def make(*variants, shapes=MLP, machine=CPU, source="org/m", reflinks=True, **recipe):
        monkeypatch.setattr(disk, "supports_reflinks", lambda _: reflinks)
        monkeypatch.setattr(sizes, "shapes_of", lambda _: shapes)
        monkeypatch.setattr("quantship.pipeline.plan.this_machine", lambda: machine)
        monkeypatch.setattr("quantship.pipeline.plan.require_setup", lambda *_: None)
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump({"variants": list(variants), **recipe}))
        return estimate_release(make_plan(source, str(tmp_path / "recipe.yaml")))

    return make


def test_the_disk_holds_the_source_the_baseline_and_every_variant(estimate):
    result = estimate("Q4_K_M", "Q8_0")
    small, large = (variant.size_bytes for variant in result.variants)
    assert 0 < result.disk_bytes - (result.source_bytes + result.baseline_bytes + small + large) < 20e6
    assert result.disk_bytes - result.low_disk_bytes == pytest.approx(small, rel=0.01)
    assert estimate("Q4_K_M", "Q8_0", resources={"low_disk": True}).disk_bytes == result.low_disk_bytes


def test_a_base_adds_its_download_its_conversion_and_its_passes(estimate, hub, tmp_path):
    hub.push("org/base", checkpoint_files())

    def with_base(**gate):
        (tmp_path / "based.yaml").write_text(yaml.safe_dump({"variants": ["Q4_K_M"], "gate": gate}))
        return estimate_release(make_plan("org/m", str(tmp_path / "based.yaml"), base="org/base"))

    plain, tuned = estimate("Q4_K_M"), with_base()
    assert tuned.disk_bytes - plain.disk_bytes == plain.source_bytes + plain.baseline_bytes
    assert all(tuned.seconds[Stage("gate", name)] > plain.seconds[Stage("gate", name)] for name in ("BF16", "Q4_K_M"))
    assert (with_base(fine_tune=False).disk_bytes, with_base(fine_tune=False).hours) == (plain.disk_bytes, plain.hours)


def test_without_reflinks_the_release_folders_count_too(estimate):
    cloned, copied = (estimate("BF16", "Q4_K_M", "NVFP4", reflinks=reflinks) for reflinks in (True, False))
    released = sum(variant.size_bytes for variant in copied.variants)
    # The repack's temporary file is gone by then.
    temporary_bytes = estimate("NVFP4_GGUF").variants[0].size_bytes
    assert copied.disk_bytes - cloned.disk_bytes == pytest.approx(released - temporary_bytes, rel=0.001)
    assert cloned.low_disk_bytes < copied.low_disk_bytes <= cloned.low_disk_bytes + copied.baseline_bytes
    assert estimate("Q4_K_M", reflinks=False).low_disk_bytes == estimate("Q4_K_M").low_disk_bytes


def test_a_rerun_needs_no_space_for_its_existing_release_folder(estimate, tmp_path, monkeypatch):
    result, plan, home = estimate("Q4_K_M", reflinks=False), make_plan("org/m"), tmp_path / "home"
    usage = shutil.disk_usage(tmp_path)._replace(free=result.disk_bytes - 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(sizes, "supports_reflinks", lambda _: False)
    write_files(home, {"releases/m/a/m-GGUF/m.gguf": bytes(600), "releases/m/b/m-GGUF/m.gguf": bytes(600)})
    with pytest.raises(InputError, match="too little disk"):
        sizes.require_disk(home, plan, result)
    write_files(home, {"releases/m/b/m-GGUF/imatrix.gguf": bytes(400)})
    sizes.require_disk(home, plan, result)


def test_split_parts_and_a_q8_0_reference_add_to_the_disk(estimate):
    plain, q8 = estimate("Q4_K_M"), estimate("Q8_0").variants[0].size_bytes
    assert (
        estimate("Q4_K_M", gguf={"split_above_gb": 0.01}).disk_bytes - plain.disk_bytes == plain.variants[0].size_bytes
    )
    assert estimate("Q4_K_M", gate={"reference": "Q8_0"}).disk_bytes - plain.disk_bytes == q8


def test_an_export_and_its_repack_are_made_once_for_both_variants(estimate):
    one, both = estimate("NVFP4"), estimate("NVFP4", "NVFP4_GGUF")
    # First the repack's temporary file takes this room, and then its control.
    passing_bytes = both.variants[1].size_bytes
    assert one.disk_bytes > one.baseline_bytes + sum(variant.size_bytes for variant in both.variants) + passing_bytes
    assert both.disk_bytes == pytest.approx(one.disk_bytes, abs=1e6) == both.low_disk_bytes
    assert both.hours_by_stage["modelopt"] == one.hours_by_stage["modelopt"]


def test_the_gate_of_a_file_that_is_not_its_own_control_takes_a_quantization_longer(estimate):
    def gate_seconds(variant, **recipe):
        return estimate(variant, **recipe).seconds[Stage("gate", variant)]

    quantizing = estimate("Q4_K_M").seconds[Stage("quantize", "Q4_K_M")]
    assert gate_seconds("NVFP4_GGUF") > gate_seconds("Q4_K_M") + quantizing
    assert gate_seconds("Q4_K_M", gguf={"output_type": "Q6_K"}) > gate_seconds("Q4_K_M") + quantizing
    assert gate_seconds("Q4_K_M", gguf={"output_type": "BF16"}) == gate_seconds("Q4_K_M")


@pytest.mark.parametrize("variant", ["Q4_K_M", "NVFP4_GGUF"])
def test_a_kv_cache_type_adds_a_pass_whether_a_flag_or_a_variable_sets_it(estimate, variant):
    settings = ({}, {"args": ["-ctk", "f16"]}, {"args": ["-ctk", "q8_0"]}, {"env": {"LLAMA_ARG_CACHE_TYPE_K": "q8_0"}})
    estimates = (estimate(variant, serve={"llama_cpp": each}) for each in settings)
    plain, default, flag, variable = (each.seconds[Stage("gate", variant)] for each in estimates)
    assert plain == default < flag == variable


def test_the_small_judge_counts_as_a_download_where_the_baseline_cannot_score_text(estimate, hub):
    hub.push("org/judge", checkpoint_files() | {"model.safetensors": safetensors({"w": [1000, 256]})})
    fork = {"git": "https://example.org/llama.cpp", "revision": "main"}

    def added(**recipe):
        on, off = (estimate("Q4_K_M", gate={"judge": judge}, **recipe) for judge in ("org/judge", "none"))
        return on.disk_bytes - off.disk_bytes, on.seconds[Stage("download")] > off.seconds[Stage("download")]

    assert added() == (0, False)
    assert added(llama_cpp=fork) == (pytest.approx(512_000, rel=0.02), True)


def test_a_draft_counts_as_download_and_as_gguf_and_a_missing_one_is_left_out(estimate, hub, caplog):
    serve = {"llama_cpp": {"speculative": {"draft": {"method": "draft-simple", "draft": "org/small"}}}}
    without = estimate("Q4_K_M", serve=serve)
    assert "org/small is left out" in caplog.text
    hub.push("org/small", checkpoint_files(dtype="bfloat16") | {"model.safetensors": safetensors({"w": [1000, 256]})})
    assert estimate("Q4_K_M", serve=serve).disk_bytes - without.disk_bytes == pytest.approx(2 * 512_000, rel=0.02)


def test_the_hours_grow_with_the_depth_and_fall_on_a_faster_machine(estimate):
    hours = [estimate("Q4_K_M", gate={"depth": depth}).hours for depth in ("static", "quick", "standard", "soak")]
    assert hours == sorted(set(hours))
    large = {name: [65536, 16384] for name in MLP}
    gpus = [(Gpu(name=name, memory_bytes=24 << 30),) for name in ("NVIDIA GeForce RTX 3090", "NVIDIA H200")]
    machines = [CPU.model_copy(update={"cores": 16, "gpus": each}) for each in ((), *gpus)]
    gate = [estimate("Q4_K_M", shapes=large, machine=machine).hours_by_stage["gate"] for machine in (CPU, *machines)]
    assert gate == sorted(set(gate), reverse=True)


def test_the_hours_follow_the_speed_that_is_measured_for_each_tensor_type(estimate, store, monkeypatch):
    exact = {name: FileSize(10**8, 8, {kind: 1}) for name, kind in (("BF16", "BF16"), ("Q4_K_M", "Q4_K"))}
    monkeypatch.setattr(GGUF, "predict_sizes", lambda *_: exact)
    estimate("Q4_K_M")  # sets the model's shapes and the machine

    def hours(pace=1, **rates):
        speed = CpuSpeed(pace, {"BF16": 1e9, "Q4_K": 1e9} | rates)
        monkeypatch.setattr(GGUF, "measure_cpu_speed", lambda *_: speed)
        return estimate_release(make_plan("org/m", quants=["Q4_K_M"]), dry_run_in=store).hours_by_stage

    usual, slow_quant = hours(), hours(Q4_K=0.5e9)
    assert hours(BF16=0.5e9)["imatrix"] == pytest.approx(2 * usual["imatrix"], rel=0.01)
    assert (slow_quant["imatrix"], slow_quant["gate"] > usual["gate"]) == (usual["imatrix"], True)
    assert hours(pace=0.25)["quantize"] == pytest.approx(4 * usual["quantize"], rel=0.02)


@pytest.mark.parametrize(("depth", "replies"), [("static", 0), ("quick", 4), ("standard", 8 + 4 + 12 + 2 * 6)])
def test_a_model_that_thinks_takes_longer_by_its_replies_times_their_reasoning(estimate, hub, depth, replies):
    template = "{{ tools }}{% if enable_thinking %}<think>{% endif %}"
    assert count_thinking_replies(Traits(None, True, False, template), GateSettings(depth=depth)) == replies
    hub.push("org/plain", checkpoint_files() | {"chat_template.jinja": b"{{ tools }}"})
    config = json.dumps({"chat_template": template}).encode()
    hub.push("org/thinks", checkpoint_files() | {"tokenizer_config.json": config})
    plain, brief, usual = (
        estimate("Q4_K_M", source=source, gate={"depth": depth, "reasoning_tokens": tokens}).hours
        for source, tokens in (("org/plain", 4096), ("org/thinks", 500), ("org/thinks", 4096))
    )
    assert (usual > plain) == bool(replies)
    assert usual - plain == pytest.approx(2 * (brief - plain), abs=0.001)


def test_only_the_active_experts_count_towards_prefill_time(estimate, hub):
    hub.push("org/moe", checkpoint_files(num_experts=8, num_experts_per_tok=2))
    experts = {f"model.layers.0.mlp.experts.{n}.up_proj.weight": [4096, 4096] for n in range(8)}
    dense, sparse = (
        estimate("Q4_K_M").hours_by_stage,
        estimate("Q4_K_M", source="org/moe", shapes=experts).hours_by_stage,
    )
    assert sparse["imatrix"] == pytest.approx(dense["imatrix"] / 4, rel=0.05)
    assert sparse["quantize"] == dense["quantize"]


def test_plan_prints_the_time_and_its_stages_add_up(release_factory):
    assert "Takes roughly" in run_cli("plan", "org/m", "--estimate", "--quant", "Q8_0").stdout
    document = run_cli("plan", "org/m", "--estimate", "--quant", "Q8_0", "--json").document
    assert document["hours"] == pytest.approx(sum(document["hours_by_stage"].values()), abs=0.001)


def test_a_new_format_and_engine_are_estimated_from_their_defaults(hub):
    class NewArtifact(Artifact):
        pass

    class NewFormat(Format):
        artifact_type = NewArtifact
        repo_kinds = ("NEW",)
        build = open = inspect = None

        def parse(self, variant):
            return VariantSpec("NEW", (variant,)) if variant.startswith("NEW") else None

        def estimate(self, variant, source, shapes, recipe):
            return FileSize(1000, 4) if variant == "NEW4" else None

    class NewEngine(Engine):
        name = title = "new"
        format = NewFormat()
        version = server = None

    hub.push("org/m", checkpoint_files())
    FORMATS.append(NewEngine.format)
    ENGINES.append(NewEngine())
    try:
        document = run_cli("plan", "org/m", "--quant", "NEW4,NEW8", "--json").document
    finally:
        FORMATS.pop()
        ENGINES.pop()
    assert not document["errors"]
    assert [variant["size_bytes"] for variant in document["variants"]] == [1000, None]
    assert set(document["hours_by_stage"]) == {"start", "download", "gate", "benchmark"}
