"""NVFP4 of SmolLM2-135M-Instruct through the real ModelOpt, gated and served without a GPU."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from quantship.source.gguf_header import read_header
from tests.support.releases import QUICK, SMOLLM, chat

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def nvfp4(default_release):
    return default_release.variants["NVFP4"]


def test_nvfp4_is_released_as_a_checkpoint_and_scored_like_the_ggufs(default_release, nvfp4):
    folder, ggufs = Path(nvfp4["path"]), default_release.variants
    assert folder == default_release.folder.with_name("SmolLM2-135M-Instruct-NVFP4")
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["quant_algo"] == "NVFP4"
    assert nvfp4["quantization"]["tokens"] == QUICK["calibration"]["tokens"]
    assert nvfp4["parameters"] == ggufs["BF16"]["parameters"]
    assert (nvfp4["engine"], nvfp4["fidelity"]["method"]) == ("llama.cpp", "emulated")
    assert nvfp4["fidelity"]["positions"] == ggufs["Q4_K_M"]["fidelity"]["positions"]


def test_the_figure_includes_4_bit_activations_and_is_gated_against_a_control(default_release, nvfp4):
    kld, metrics = nvfp4["fidelity"]["kld"], {metric["name"]: metric["value"] for metric in nvfp4["metrics"]}
    assert default_release.variants["Q5_K_M"]["fidelity"]["kld"] < metrics["weights_only_kld"] < kld / 1.4
    assert 0.6 < kld / metrics["expected_kld"] < 0.85  # the control is rounded without compensation
    assert nvfp4["limits"]["max_kld"] == pytest.approx(2 * metrics["expected_kld"], abs=1e-4)
    assert f"{kld:.4f} ± {nvfp4['fidelity']['kld_error']:.4f}¶" in Path(nvfp4["path"], "README.md").read_text()


def test_the_export_keeps_the_sources_files(default_release, nvfp4):
    source = {file["path"]: file["sha256"] for file in default_release.document["source"]["files"]}
    exported = {file["path"]: file["sha256"] for file in nvfp4["files"]}
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert exported[name] == source[name]
    assert {Path(nvfp4["path"], name).stat().st_mode & 0o777 for name in exported} == {0o644}


def test_the_report_says_what_the_repack_does_not_cover(nvfp4):
    (coverage,) = (finding["message"] for finding in nvfp4["findings"] if finding["check"] == "coverage")
    assert "covers the weights, not 4-bit activations or GPU kernels" in coverage
    assert "Only its KL divergence includes 4-bit activations, emulated in torch" in coverage
    assert "vllm" in [entry["check"] for entry in nvfp4["not_run"]]
    assert (nvfp4["clearance"], nvfp4["w4a4_verified"]) == ("private", False)
    recipe = yaml.safe_load(Path(nvfp4["path"], "vllm-recipe.yaml").read_text())
    assert "verified" not in (recipe["meta"].get("hardware") or {}).values()


def test_serve_runs_the_repack_since_that_is_what_passed(nvfp4, session, tmp_path):
    copy = shutil.copytree(nvfp4["path"], tmp_path / "downloaded")
    with session.serving(copy) as http:
        assert "Paris" in chat(http, "What is the capital of France?")["choices"][0]["message"]["content"]
    refused = session.run("serve", copy, "--engine", "vllm")
    assert (refused.status, "NVFP4 has no passing test run in vllm" in refused.stderr) == (2, True)


@pytest.fixture(scope="module")
def speculative(default_release, session):
    modes = {
        "lookup": {"method": "ngram"},
        "small": {"method": "draft_model", "draft": SMOLLM},
        "mtp": {"method": "mtp"},
    }
    profiles = {"plain": {}, "lookup": {"speculative": "lookup"}, "small": {"speculative": "small"}}
    profiles["absent"] = {"speculative": "mtp", "required": False}
    recipe = {
        **QUICK,
        "gate": {"depth": "quick", "probes": ["sky", "capital", "code"], "answer_tokens": 32},
        "benchmark": QUICK["benchmark"] | {"streams": 2},
        "serve": {"llama_cpp": {"speculative": modes, "profiles": profiles}},
    }
    result = session.release(SMOLLM, "--quant", "nvfp4-gguf", recipe=recipe)
    assert result.status == 0, result.stderr
    return result


@pytest.mark.long
def test_the_repack_can_be_released_without_being_made_again(speculative):
    tensors = read_header(Path(speculative.variants["NVFP4_GGUF"]["path"])).tensors
    assert "NVFP4" in {tensor.type_name for tensor in tensors}
    assert not any(step.startswith(("quantize", "audit", "repack")) for step in speculative.steps_run)


@pytest.mark.long
def test_speculation_is_gated_and_its_draft_is_pinned(speculative):
    runs = {run["profile"]["name"]: run for run in speculative.variants["NVFP4_GGUF"]["runs"]}
    verdicts = {name: run["verdict"] for name, run in runs.items()}
    assert verdicts == {"plain": "pass", "lookup": "pass", "small": "pass", "absent": "fail"}
    for name in ("lookup", "small"):
        doubts = [
            f["message"] for f in runs[name]["findings"] if f["check"] == "speculation" and f["severity"] != "info"
        ]
        # Where the answers diverge depends on the processor's rounding.
        assert [doubt for doubt in doubts if not re.search("a multi-token character|rounding may explain", doubt)] == []
        assert runs[name]["speed"]["decode_tokens_per_s"] > 0
        assert [point["streams"] for point in runs[name]["speed"]["sweep"]] == [1, 2]
    assert runs["small"]["draft"]["commit"] == speculative.document["source"]["commit"]


@pytest.mark.long
def test_serve_takes_only_a_profile_that_passed(speculative, session):
    path = speculative.variants["NVFP4_GGUF"]["path"]
    with session.serving(path, "--profile", "small") as http:
        assert chat(http, "Why is the sky blue?")["timings"]["draft_n_accepted"] > 0
    refused = session.run("serve", path, "--profile", "absent")
    assert (refused.status, "These passed: plain in llama.cpp, lookup" in refused.stderr) == (2, True)
