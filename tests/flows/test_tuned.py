"""Tuned and repaired variants of a real model, through the command."""

import json
import shutil
from pathlib import Path

import pytest

from quantship.source.files import match_names
from quantship.source.gguf_header import read_header
from tests.support.hub import TOKEN, FakeHub
from tests.support.releases import QUICK, SMOLLM, chat

pytestmark = [pytest.mark.real, pytest.mark.long]
TUNED = "tuned:Q3_K_M"


def kld_of(result, name):
    return result.variants[name]["fidelity"]["kld"]


@pytest.fixture(scope="module")
def tuned(session, default_release):
    result = session.release(SMOLLM, "--quant", f"Q3_K_M,{TUNED}", recipe=QUICK)
    assert result.status == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def repaired(session, default_release, tuned):
    """Both variants miss their KLD limits. A repair can meet that of NVFP4, but not that of Q2_K."""
    limits = {"Q2_K": 0.001, "NVFP4": 0.9 * kld_of(default_release, "NVFP4")}
    gate = QUICK["gate"] | {"limits_by_variant": {name: {"max_kld": limit} for name, limit in limits.items()}}
    return session.release(
        SMOLLM, "--quant", "Q2_K,NVFP4", recipe=QUICK | {"gate": gate, "repair": {"tries": 2, "size_allowance": 0.2}}
    )


def test_a_tuned_file_has_a_much_lower_kld_at_no_greater_size(default_release, tuned):
    variant, stock = tuned.variants[TUNED], tuned.variants["Q3_K_M"]
    assert variant["size_bytes"] <= stock["size_bytes"]
    assert kld_of(tuned, TUNED) < 0.65 * kld_of(tuned, "Q3_K_M")
    assert [variant["tuning"][file]["kld"] for file in ("tuned", "stock")] == [
        kld_of(tuned, TUNED),
        kld_of(tuned, "Q3_K_M"),
    ]
    assert (variant["tuning"]["shipped"], variant["tuning"]["method"]["rounded_share"]) == ("tuned", 1)
    assert variant["path"].endswith(f"-tuned-q3km-{variant['bits_per_weight']:.2f}bpw.gguf")
    assert "quantize Q3_K_M" not in tuned.steps_run


def test_the_card_has_both_figures_and_the_layout_is_published(default_release, session, tuned):
    with FakeHub() as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}
        repo = "acme/SmolLM2-135M-Instruct-GGUF"
        assert session.run("publish", tuned.document["release"], "--owner", "acme", env=env).status == 0
        assert session.run("verify", repo, env=env).status == 0
        files = hub.files(repo)
        assert session.run("withdraw", repo, "tuned:q3", "--reason", "A test.", env=env).status == 0
        assert [name for name in hub.files(repo) if name.startswith("layouts/") or name.endswith("bpw.gguf")] == []
    (row,) = (line for line in files["README.md"].decode().splitlines() if line.endswith("| tuned |"))
    assert all(f"{kld_of(tuned, name):.4f}" in row for name in (TUNED, "Q3_K_M"))
    unlike = tuned.variants[TUNED]["tuning"]["unlike"]
    assert f"| {unlike['tuned_kld'] / unlike['stock_kld']:.2f} |" in row
    tensors = read_header(Path(tuned.variants[TUNED]["path"])).tensors
    lines = [f"^{tensor.name}$={tensor.type_name.lower()}" for tensor in tensors if len(tensor.shape) > 1]
    assert files["layouts/tuned-Q3_K_M.txt"].decode().splitlines() == lines
    assert [name for name in files if ":" in name] == []


def test_a_corrupted_block_in_a_tuned_file_is_detected(default_release, session, tuned, tmp_path):
    path = Path(shutil.copy(tuned.variants[TUNED]["path"], tmp_path))
    tensor = next(each for each in read_header(path).tensors if each.type_name == "Q8_0" and "blk" in each.name)
    with path.open("r+b") as file:
        file.seek(tensor.offset + 2)
        file.write(bytes(range(0, 256, 8)))
    result = session.run("check", path, "--source", SMOLLM, "--depth", "static", "--json")
    errors = [each["message"] for each in result.document["findings"] if each["severity"] == "error"]
    assert (result.status, [tensor.name in message for message in errors]) == (1, [True])


def test_a_tuned_file_is_served(default_release, session, tuned):
    with session.serving(tuned.variants[TUNED]["path"]) as http:
        assert "Paris" in chat(http, "What is the capital of France?")["choices"][0]["message"]["content"]


def test_a_rejected_checkpoint_passes_with_its_worst_layers_left_unquantized(default_release, repaired):
    variant = repaired.variants["NVFP4"]
    first, *_, last = variant["repairs"]
    assert (first["status"], last["status"], variant["released"]) == ("rejected", "passed", True)
    assert first["size_bytes"] < variant["size_bytes"] <= 1.2 * first["size_bytes"]
    declared = json.loads((Path(variant["path"]) / "hf_quant_config.json").read_text())["quantization"]
    assert last["raised"] and match_names(last["raised"], declared["exclude_modules"]) == sorted(last["raised"])
    assert "sensitivity" not in repaired.steps_run


def test_every_try_of_a_repair_that_fails_is_recorded(default_release, repaired):
    variant = repaired.variants["Q2_K"]
    tries = variant["repairs"]
    assert (repaired.status, variant["released"], [each["status"] for each in tries]) == (1, False, ["rejected"] * 3)
    assert tries[0]["kld"] > tries[1]["kld"] > tries[2]["kld"]
    assert tries[0]["size_bytes"] < tries[1]["size_bytes"] < tries[2]["size_bytes"] <= 1.2 * tries[0]["size_bytes"]
    assert "repair 2" in (repaired.folder / "README.md").read_text()
