"""`plan --gpus`, and what a plan does about servers that would not start."""

from dataclasses import replace

import pytest
import yaml

from quantship.core.errors import UnsupportedError
from quantship.engines.vllm.engine import VllmEngine
from quantship.formats.gguf.format import GGUF
from quantship.memory.machines import machine_for
from quantship.pipeline import build
from quantship.pipeline.estimate.sizes import estimate_release
from quantship.pipeline.plan import read_request
from tests.support.fake_release import run_cli
from tests.support.gpus import simulate_machine
from tests.support.real_shapes import write_real_shape


@pytest.fixture
def plan(tmp_path):
    def run(model, *options, **recipe):
        if recipe:
            (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
            options += ("--recipe", tmp_path / "recipe.yaml")
        return run_cli("plan", write_real_shape(tmp_path, model, stacks_experts=True), "--estimate", *options)

    return run


@pytest.fixture
def vllm_refuses(monkeypatch):
    def refuse(*variants):
        def plan_server(engine, question):
            command = original(engine, question)
            is_refused = question.model.variant in variants
            return replace(command, obstacle=UnsupportedError("It is too large.", "Shrink it.") if is_refused else None)

        monkeypatch.setattr(VllmEngine, "plan_server", plan_server)

    original = VllmEngine.plan_server
    return refuse


def served(result):
    return list(dict.fromkeys((each["variant"], each["engine"]) for each in result.document["serve"]))


def test_nothing_is_taken_from_this_machine(plan):
    documents = []
    for here in ("cpu", "dgx-spark", "2x8GiB"):
        with simulate_machine(here, host_used_gib=1):
            documents.append(plan("llama-70b", "--gpus", "2xh100", "--json").document)
    assert documents[0] == documents[1] == documents[2]
    assert (documents[0]["target"], documents[0]["errors"]) == ("h100", [])


@pytest.mark.parametrize("spec", ["8xh100", "dgx-spark", "2x24GiB,1x16GiB"])
def test_the_servers_are_those_that_a_plan_on_that_machine_shows(plan, spec, monkeypatch):
    monkeypatch.setattr("quantship.pipeline.plan.require_setup", lambda *_: None)
    from_here = plan("qwen3.5-27b", "--gpus", spec, "--json").document
    with simulate_machine(spec):
        there = plan("qwen3.5-27b", "--json").document
    assert from_here["serve"] == there["serve"] != []
    assert (from_here["hours"], from_here["warnings"]) == (there["hours"], there["warnings"])


def test_a_tuned_checkpoint_is_spread_over_the_gpus_that_its_size_needs(plan):
    document = plan(
        "llama-70b", "--gpus", "4xh100", "--quant", "tuned:NVFP4", "--quant", "tuned:NVFP4:15.9bpw", "--json"
    )
    commands = (each for each in document.document["serve"] if each["engine"] == "vllm")
    gpus = {each["variant"]: each["args"][each["args"].index("--tensor-parallel-size") + 1] for each in commands}
    assert int(gpus["tuned:NVFP4"]) < int(gpus["tuned:NVFP4:15.9bpw"])


def test_the_plain_output_names_the_assumed_host_and_shows_the_commands(plan):
    text = plan("llama-8b", "--gpus", "4090", "--quant", "Q4_K_M").stdout
    assert "8 cores and 64 GiB of main memory" in " ".join(text.split())
    assert "llama-server --jinja --threads 8 -ngl 33 --ctx-size 32768 --parallel 4" in text
    assert "llama-server" not in plan("llama-8b", "--quant", "Q4_K_M").stdout


def test_several_sparks_are_planned_as_one_and_an_unknown_gpu_is_refused(plan):
    document = plan("llama-8b", "--gpus", "2xdgx-spark", "--json").document
    assert (len(document["machine"]["gpus"]), "one computer" in document["warnings"][0]) == (1, True)
    assert plan("llama-8b", "--gpus", "h1000").status == plan("llama-8b", "--gpus", "").status == 2


def test_a_baseline_beyond_unified_memory_is_not_served_and_cannot_be_released(plan):
    result = plan("llama-70b", "--gpus", "dgx-spark", "--quant", "Q4_K_M", "--json")
    assert (served(result), "will not serve it" in result.document["warnings"][0]) == ([("Q4_K_M", "llama.cpp")], True)
    refused = plan("llama-70b", "--gpus", "dgx-spark", "--quant", "Q4_K_M,BF16")
    assert (refused.status, "Leave BF16 out" in refused.stderr) == (2, True)


@pytest.mark.parametrize("spec", ["dgx-spark", "2x24GiB"])
def test_a_default_variant_beyond_the_memory_is_skipped_and_a_named_one_is_refused(plan, spec):
    ultra = "llama-3.1-nemotron-ultra-253b"
    document = plan(ultra, "--gpus", spec, "--json").document
    assert "in llama-server" in {each["name"]: each["reason"] for each in document["skipped"]}["Q5_K_M"]
    assert "Q2_K" in {each["variant"] for each in document["serve"]} & {each["name"] for each in document["variants"]}
    assert plan(ultra, "--gpus", spec, "--quant", "Q5_K_M").status == 2
    on_cpu = plan(ultra, "--gpus", spec, "--quant", "Q5_K_M", "--json", llama_cpp={"gpu_layers": 0}).document
    assert "from disk for every token" in on_cpu["warnings"][-1]
    assert on_cpu["hours"] > 24 and on_cpu["serve"][0]["env"]["CUDA_VISIBLE_DEVICES"] == ""


def test_more_gpu_layers_than_fit_are_refused(plan):
    result = plan("llama-70b", "--gpus", "h100", "--quant", "Q4_K_M", llama_cpp={"gpu_layers": 99})
    assert (result.status, "Lower llama_cpp.gpu_layers" in result.stderr) == (2, True)


def test_a_variant_that_vllm_cannot_serve_is_tested_as_its_repack_unless_vllm_is_required(plan, vllm_refuses):
    vllm_refuses("NVFP4")
    result = plan("llama-8b", "--gpus", "h100", "--quant", "NVFP4", "--json")
    assert served(result) == [("BF16", "llama.cpp"), ("NVFP4", "llama.cpp")]
    assert "It is too large." in result.document["warnings"][-1]
    assert plan("llama-8b", "--gpus", "h100", "--quant", "NVFP4", vllm={"use": "always"}).status == 2


def test_one_of_two_variants_that_vllm_cannot_serve_is_refused(plan, vllm_refuses):
    vllm_refuses("FP8")
    result = plan("llama-8b", "--gpus", "h100", "--quant", "NVFP4,FP8")
    assert (result.status, "Shrink it." in result.stderr) == (2, True)


def test_llama_cpp_serves_the_baseline_where_vllm_cannot(plan, vllm_refuses):
    vllm_refuses("BF16")
    result = plan("llama-8b", "--gpus", "h100", "--quant", "NVFP4", "--json")
    assert served(result) == [("BF16", "llama.cpp"), ("NVFP4", "vllm"), ("NVFP4", "llama.cpp")]


def make_plan_for(spec, folder, *quants):
    return read_request(str(folder), "default", quants, None, None, False).on_another_machine(machine_for(spec))


def test_a_model_that_only_vllm_loads_is_planned_without_llama_cpp(tmp_path, store, monkeypatch):
    def refuse(*_):
        raise UnsupportedError("No converter.", "Write one.")

    monkeypatch.setattr(GGUF, "predict_sizes", refuse)
    folder = write_real_shape(tmp_path, "llama-70b")
    result = estimate_release(make_plan_for("h100", folder, "NVFP4"), dry_run_in=store)
    assert [(each.variant, each.engine) for each in result.servers] == [("NVFP4", "vllm")]
    for spec, variant in (("h100", "Q4_K_M"), ("4090", "NVFP4")):
        with pytest.raises(UnsupportedError, match="No converter"):
            estimate_release(make_plan_for(spec, folder, variant), dry_run_in=store)


def test_a_release_does_without_what_its_plan_left_out(tmp_path, store, monkeypatch):
    monkeypatch.setattr(build, "require_disk", lambda *_: None)
    monkeypatch.setattr(build, "require_matching_tensors", lambda *_: None)
    monkeypatch.setattr(GGUF, "prepare", lambda *_: {})
    plan = make_plan_for("4090", write_real_shape(tmp_path, "llama-70b"), "NVFP4")
    assert (plan.engines.used, build.set_up(plan, store).plan.engines.used) == (("llama.cpp", "vllm"), ("llama.cpp",))


def test_a_worker_that_is_handed_its_files_skips_no_variant(tmp_path):
    plan = make_plan_for("dgx-spark", write_real_shape(tmp_path, "llama-3.1-nemotron-ultra-253b"), "Q2_K", "Q5_K_M")
    kept = estimate_release(plan, builds=False).plan
    assert (kept.variants.names, "cannot serve Q5_K_M" in kept.notes[-1]) == (("Q2_K", "Q5_K_M"), True)
