"""The real release of SmolLM2-135M-Instruct, published to the fake Hub and fetched back."""

import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from quantship.core.store import Store
from quantship.recipe.model import SourceSettings
from quantship.source.checkpoint import fetch_checkpoint
from quantship.source.source import resolve_source
from tests.support.hub import APPLY_THEN_DROP, APPLY_THEN_STALL, DROP, TOKEN, FakeHub
from tests.support.releases import BRIEF, QUICK, SMOLLM, chat
from tests.support.stack import wait_until

pytestmark = pytest.mark.real
GGUF, NVFP4 = (f"acme/SmolLM2-135M-Instruct-{kind}" for kind in ("GGUF", "NVFP4"))
FILE = "SmolLM2-135M-Instruct-Q4_K_M.gguf"


@pytest.fixture(scope="module")
def published(default_release, session):
    checkpoint = fetch_checkpoint(Store(session.home), resolve_source(SMOLLM, SourceSettings()))
    with FakeHub() as hub:
        hub.push(SMOLLM, {name: (checkpoint.folder / name).read_bytes() for name in checkpoint.sha256})
        hub.faults["upload"] += [None, DROP]
        hub.faults["commit"] += [429, APPLY_THEN_DROP]
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": TOKEN}
        result = session.release(SMOLLM, "--quant", "Q4_K_M,NVFP4", "--publish", "acme", recipe=QUICK, env=env)
        assert result.status == 0, result.stderr
        yield hub, env, result


def test_each_repo_gets_one_commit_with_a_card_that_names_the_source(published):
    hub, _, result = published
    assert [(each["repo"], each["commit"]) for each in result.document["published"]] == [
        (repo, hub.heads[repo]) for repo in (GGUF, NVFP4)
    ]
    assert (len(hub.history[GGUF]), len(hub.history[NVFP4]), result.steps_run) == (1, 1, {})
    assert f"license: apache-2.0\nbase_model: {SMOLLM}\n" in hub.files(GGUF)["README.md"].decode()


def test_neither_the_token_nor_local_paths_are_leaked(published, session):
    hub, _, result = published
    local = str(session.home.parent).encode()
    assert not [name for repo in (GGUF, NVFP4) for name, data in hub.files(repo).items() if local in data]
    written = list(session.home.glob("mlflow.db*"))
    written += (path for name in ("logs", "mlflow-artifacts") for path in (session.home / name).rglob("*"))
    assert not [path for path in written if path.is_file() and TOKEN.encode() in path.read_bytes()]
    assert TOKEN not in result.stdout + result.stderr


def test_the_summary_is_a_prefect_artifact_and_the_parameters_hold_no_token(published, session):
    with httpx.Client(base_url=session.prefect_url, trust_env=False) as prefect:
        summaries = [
            each["data"]
            for each in prefect.post("/artifacts/filter", json={"artifacts": {"type": {"any_": ["markdown"]}}}).json()
        ]
        runs = prefect.post("/flow_runs/filter", json={})
    assert any("| Q4_K_M |" in summary and f"{published[0].url}/{GGUF}" in summary for summary in summaries)
    assert ("acme" in [run["parameters"]["publish"] for run in runs.json()], TOKEN in runs.text) == (True, False)


def test_the_files_from_the_cards_download_command_verify_and_can_be_served(published, session, tmp_path):
    hub, env, _ = published
    assert f"hf download {GGUF} {FILE} --local-dir ." in hub.files(GGUF)["README.md"].decode()
    command = [Path(sys.executable).with_name("hf"), "download", GGUF, "--local-dir", tmp_path]
    subprocess.run(
        command, env=env | {"HF_HOME": str(tmp_path / ".cache"), "HF_HUB_DISABLE_UPDATE_CHECK": "1"}, check=True
    )
    assert session.run("verify", tmp_path, "--json").document["findings"] == []
    with session.serving(tmp_path / FILE) as http:
        assert "Paris" in chat(http, "What is the capital of France?")["choices"][0]["message"]["content"]


def test_a_deep_verification_downloads_and_gates_again(published, session):
    result = session.run("verify", GGUF, "--deep", "--json", env=published[1])
    assert result.status == 0, result.stderr
    assert any(": pass with --depth quick" in finding["message"] for finding in result.document["findings"])


@pytest.mark.long
def test_a_deep_verification_fails_what_the_gate_now_rejects(published, session):
    recipe = session.recipe_file({**QUICK, "gate": {"depth": "quick", "limits": {"max_kld": 0.001}}})
    result = session.run("verify", GGUF, "--deep", "--recipe", recipe, "--json", env=published[1])
    assert (result.status, [f["check"] for f in result.document["findings"] if f["severity"] == "error"]) == (
        1,
        ["kld"],
    )


@pytest.mark.parametrize("route", [pytest.param("upload", marks=pytest.mark.long), "commit"])
def test_a_sigkill_in_mid_publication_leaves_nothing_partial_and_a_rerun_finishes_it(published, session, route):
    hub, env, first = published
    if route == "upload":  # the Hub asks only for what it lacks
        del hub.blobs[first.variants["Q4_K_M"]["files"][0]["sha256"]]
    hub.owners.add(owner := f"killed-{route}")
    repo, options = GGUF.replace("acme", owner), ("--quant", "Q4_K_M", "--publish", owner)
    hub.faults[route].append(APPLY_THEN_STALL)
    with session.started("release", SMOLLM, *options, "--recipe", session.recipe_file(QUICK), env=env) as process:
        wait_until(lambda: process.poll() is not None or not hub.faults[route], pause=0.05)
        wait_until(lambda: route == "upload" or hub.history[repo], pause=0.05)
    assert (process.returncode, len(hub.history[repo])) == (-9, int(route == "commit"))
    result = session.release(SMOLLM, *options, recipe=QUICK, env=env)
    assert (result.status, result.steps_run, len(hub.history[repo])) == (0, {}, 1), result.stderr
    assert session.run("verify", repo, "--json", env=env).document["findings"] == []


@pytest.mark.long
def test_low_disk_mode_keeps_the_variant_only_on_the_hub(published, session):
    hub, env, _ = published
    hub.owners.add("lean")
    repo, options = GGUF.replace("acme", "lean"), ("--quant", "Q5_0", "--publish", "lean", "--low-disk")
    result = session.release(SMOLLM, *options, recipe=BRIEF, env=env)
    assert result.status == 0, result.stderr
    assert (result.variants["Q5_0"]["offloaded_to"], len(hub.history[repo])) == (repo, 1)
    assert not list(session.home.rglob("*Q5_0.gguf"))
    assert session.run("verify", repo, "--json", env=env).document["findings"] == []
