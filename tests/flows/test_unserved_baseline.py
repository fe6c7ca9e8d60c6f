"""Real releases of a model whose unquantized form no engine serves. Each released file still has a KL divergence."""

import json
import shutil
import subprocess
import sys

import pytest

from quantship.source.safetensors_file import read_tensors, write_tensors
from tests.conftest import link_user_toolchain
from tests.support.releases import BRIEF, Result, Session
from tests.support.toolchains import ensure_rig

pytestmark = [pytest.mark.real, pytest.mark.long]
SMALL = BRIEF | {"calibration": {"tokens": 1024}, "evaluation": {"positions": 256}}
WITHOUT_ROOM_FOR_BF16 = """
import runpy
from quantship.engines.llama_cpp.server import LlamaServer
LlamaServer.exceeds_memory = lambda server, needs: server.variant == "BF16"
runpy.run_module("quantship", run_name="__main__")
"""


def list_not_run(variant):
    return {note["check"]: note["reason"] for note in variant["not_run"]}


def test_a_baseline_that_exceeds_the_memory_gives_its_logits_and_is_never_served(llama, tiny, prefect_url, tmp_path):
    home = Session(tmp_path, prefect_url)
    arguments = ["release", tiny["talking"], "--json", "--quant", "Q8_0", "--recipe", home.recipe_file(SMALL)]
    command = [sys.executable, "-c", WITHOUT_ROOM_FOR_BF16, *arguments]
    done = subprocess.run(command, env=home.environment(), cwd=tmp_path, capture_output=True, text=True)
    result = Result(done.returncode, done.stdout, done.stderr)
    assert result.status == 0, result.stderr
    baseline, quant = result.variants["BF16"], result.variants["Q8_0"]
    assert (quant["released"], quant["fidelity"]["method"]) == (True, "llama-cpp-python")
    assert (baseline["released"], baseline["speed"], baseline["transcripts"]) == (False, None, None)
    assert {"load Q8_0", "reference"} <= result.steps_run.keys() and "load BF16" not in result.steps_run
    assert "exceeds this machine's memory" in list_not_run(baseline)["load"] == list_not_run(quant)["rates"]


@pytest.fixture
def unconvertible(tiny, tmp_path):
    """The talking model, under a name that only vLLM knows, and with heads of 64 channels, which the rig needs."""
    folder = shutil.copytree(tiny["talking"], tmp_path / "aquila")
    tensors = read_tensors([tiny["talking"] / "model.safetensors"])
    widened = {name: tensors[name.replace("k_proj", "q_proj").replace("v_proj", "o_proj")] for name in tensors}
    write_tensors(folder / "model.safetensors", widened)
    changes = {"num_attention_heads": 1, "head_dim": 64, "architectures": ["AquilaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_bytes()) | changes))
    return folder


@pytest.mark.live_vllm
def test_an_export_without_a_repack_or_a_baseline_in_vllm_is_scored_against_transformers(
    llama, modelopt, unconvertible, user_toolchains, prefect_url, tmp_path
):
    recipe = SMALL | {
        "vllm": {"command": [link_user_toolchain(user_toolchains, ensure_rig)], "baseline": "never"},
        "serve": {"vllm": {"args": "--enforce-eager --dtype float32 --max-model-len 1024 --max-num-seqs 2"}},
    }
    result = Session(tmp_path, prefect_url).release(unconvertible, "--quant", "NVFP4", recipe=recipe)
    assert result.status == 0, result.stderr
    baseline, export = result.variants["BF16"], result.variants["NVFP4"]
    assert [run["engine"] for run in export["runs"]] == ["vllm"]
    assert (export["clearance"], export["fidelity"]["method"]) == ("public", "top-k estimate")
    assert any("source in transformers" in finding["message"] for finding in export["findings"])
    assert "emulated_kld" in {metric["name"] for metric in export["metrics"]}
    assert {"load", "repack"} <= list_not_run(baseline).keys()
    assert not [step for step in result.steps_run if step.startswith("load BF16")]
