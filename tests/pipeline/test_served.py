"""`serve` takes only model settings from a release that was made elsewhere."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from quantship.core.errors import InputError
from quantship.core.store import Store
from quantship.engines.vllm.engine import VllmEngine
from quantship.manifest.local import find_released, record_as_made_here
from quantship.pipeline.serve import released_server
from quantship.recipe.model import Recipe
from quantship.recipe.profile import Profile, Speculative
from quantship.serving.launch import private_address
from tests.support.fake_release import run_cli
from tests.support.stored_release import StoredRelease

ARGS = ("--ctx-size", "512", "--log-file", "marker")
ENV = {"LD_LIBRARY_PATH": "."}
PROFILE = Profile(args=ARGS, env=ENV)


@pytest.fixture(autouse=True)
def without_engines(monkeypatch):
    """The server is only constructed. A vLLM's `key` is the release that would have been installed."""
    llama = SimpleNamespace(commit="f5e6915c2", target="cpu", uses_gpu=False)
    monkeypatch.setattr("quantship.formats.gguf.format.ensure_llama_cpp", lambda _: llama)
    monkeypatch.setattr(
        "quantship.engines.vllm.engine.ensure_vllm",
        lambda origin, _: SimpleNamespace(version="0.35.0", key=origin.version, is_cpu_build=False),
    )


def release_with(release_factory, variant="Q4_K_M", **run):
    made = StoredRelease(release_factory, variant)
    outcome = made.build(variant)
    made.outcomes[variant] = replace(outcome, runs=(replace(outcome.runs[0], **run),))
    return made.assemble().paths[variant]


def server_of(home, path, recipe=None):
    return released_server(Store(home), find_released(path), None, None, recipe)


@contextmanager
def edited_run(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    yield manifest["variants"][-1]["runs"][0]
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_a_release_of_this_home_is_served_with_all_its_settings(release_factory, tmp_path, caplog):
    path = release_with(release_factory, profile=PROFILE)
    moved = shutil.copytree(path.parent, tmp_path / "moved") / path.name
    assert [server_of(release_factory.home, each).profile for each in (path, moved)] == [PROFILE, PROFILE]
    assert "--log-file" not in caplog.text


def test_a_release_copied_into_another_homes_releases_is_not_trusted(release_factory, tmp_path, caplog):
    path, other = release_with(release_factory, profile=PROFILE), tmp_path / "other"
    shutil.copytree(release_factory.home / "releases", other / "releases")
    copy = other / path.relative_to(release_factory.home)
    assert server_of(other, copy).profile == Profile(args=("--ctx-size", "512"))
    assert all(text in caplog.text for text in ("--log-file marker", "LD_LIBRARY_PATH=.", "--recipe"))
    assert server_of(other, copy, Recipe()).profile == Profile(args=("--ctx-size", "512"))
    assert server_of(other, copy, Recipe(serve={"llama_cpp": {"args": ARGS, "env": ENV}})).profile == PROFILE


def test_a_manifest_that_was_replaced_in_place_is_not_trusted(release_factory):
    path = release_with(release_factory)
    with edited_run(path.parent) as run:
        run["profile"] |= {"args": ARGS, "env": ENV}
    assert server_of(release_factory.home, path).profile == Profile(args=("--ctx-size", "512"))


@pytest.mark.parametrize("named", ["org/m", None])
def test_a_draft_that_only_the_manifest_names_is_not_downloaded(release_factory, tmp_path, caplog, named):
    path = release_with(release_factory)
    speculative = Speculative(mode="small", method="draft_model" if named else "mtp", tokens=3, draft=named)
    with edited_run(path.parent) as run:
        run["profile"]["speculative"] = speculative.model_dump()
        run["draft"] = json.loads((path.parent / "manifest.json").read_text())["source"]
    server = server_of(tmp_path / "other", path)
    assert (server.draft, list(tmp_path.glob("other/store/download/*"))) == (None, [])
    assert "org/m" in caplog.text


def test_a_recipe_vouches_only_for_the_draft_that_it_names(release_factory, tmp_path):
    modes = {"small": {"method": "draft_model", "draft": "org/mine"}}
    speculative = Speculative(mode="small", method="draft_model", tokens=3, draft="org/mine")
    path = release_with(release_factory, profile=Profile(name="small", speculative=speculative))
    with edited_run(path.parent) as run:
        run["draft"] = json.loads((path.parent / "manifest.json").read_text())["source"]
    with pytest.raises(InputError, match="org/mine"):
        server_of(tmp_path / "other", path, Recipe(serve={"llama_cpp": {"speculative": modes}}))
    assert not list(tmp_path.glob("other/store/download/*"))


def test_only_this_homes_manifest_chooses_a_vllm_to_install(release_factory, tmp_path, monkeypatch, caplog):
    path = release_with(release_factory, "NVFP4", engine="vllm", engine_version="0.1.2")
    monkeypatch.setattr(VllmEngine, "can_run", lambda *_: True)
    assert server_of(release_factory.home, path).vllm.key == "0.1.2"
    assert server_of(tmp_path / "other", path).vllm.key is None
    assert "vllm.version" in caplog.text
    assert server_of(tmp_path / "other", path, Recipe(vllm={"version": "0.1.2"})).vllm.key == "0.1.2"


@pytest.mark.parametrize(("part", "key"), [("source", "repo"), ("variant", "path"), ("run", "transcripts")])
def test_a_manifest_cannot_point_outside_its_folder(release_factory, tmp_path, part, key):
    path = release_with(release_factory).with_name("manifest.json")
    manifest = json.loads(path.read_text())
    variant = manifest["variants"][-1]
    {"source": manifest["source"], "variant": variant, "run": variant["runs"][0]}[part][key] = str(tmp_path)
    path.write_text(json.dumps(manifest))
    result = run_cli("verify", path.parent)
    assert (result.status, "leads out of the folder" in result.stderr) == (2, True)


@pytest.mark.real
def test_llama_server_overwrites_no_file_that_an_edited_manifest_names(release_factory, llama, tmp_path, monkeypatch):
    """The made-up weights do not load, but llama-server opens its log file before that."""
    monkeypatch.setattr("quantship.formats.gguf.format.ensure_llama_cpp", lambda _: llama)
    path, marker = release_with(release_factory), tmp_path / "marker"
    marker.write_text("mine")
    with edited_run(path.parent) as run:
        run["profile"] |= {"args": ["--log-file", str(marker)], "env": {"LLAMA_ARG_LOG_FILE": str(marker)}}
    result = run_cli("serve", path, "--port", private_address().port)
    assert (marker.read_text(), "Left out: --log-file" in result.stderr) == ("mine", True)
    record_as_made_here(release_factory.home, (path.parent / "manifest.json").read_bytes())
    run_cli("serve", path, "--port", private_address().port)
    assert marker.read_text() != "mine"
