"""The locations of a source, and the ways to name it."""

import hashlib
import json

import pytest
from huggingface_hub import constants, snapshot_download
from hypothesis import given
from hypothesis import strategies as st

from quantship.api.source_entry import SourceEntry
from quantship.core.errors import InputError, UnreachableError
from quantship.recipe.model import SourceSettings
from quantship.source.checkpoint import fetch_checkpoint, tidy_checkpoint
from quantship.source.hub import Address, parse_address
from quantship.source.mends import open_source
from quantship.source.source import resolve_source
from quantship.source.tensors import read_shapes
from tests.support.files import checkpoint_files, safetensors, write_files

WORD = st.from_regex(r"[a-z0-9][a-z0-9_-]{0,6}", fullmatch=True)
HASHES = {name: hashlib.sha256(data).hexdigest() for name, data in checkpoint_files().items()}


def resolve(text):
    return resolve_source(str(text), SourceSettings())


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        (" org/m/ ", "org/m"),
        ("hf://org/m@v1", "org/m@v1"),
        ("org/m@refs/pr/3", "org/m@refs/pr/3"),
        ("huggingface.co/org/m?library=transformers", "org/m"),
        ("https://hf.co/org/m#usage", "org/m"),
        ("https://huggingface.co/org/m/tree/main", "org/m@main"),
        ("https://huggingface.co/org/m/tree/refs%2Fpr%2F3/final%20run/", "org/m/final run@refs/pr/3"),
        ("https://huggingface.co/org/m/blob/v1/a/config.json", "org/m/a@v1"),
        ("https://huggingface.co/org/m/resolve/v1/model.safetensors?download=true", "org/m@v1"),
        ("https://huggingface.co/gpt2/commit/0a1b", "gpt2@0a1b"),
    ],
)
def test_pasted_hub_addresses_are_parsed(text, meant):
    assert str(parse_address(text)) == meant


@given(WORD, WORD, st.none() | WORD, st.lists(WORD, max_size=3))
def test_an_address_survives_formatting_and_parsing(owner, name, revision, folders):
    address = Address(f"{owner}/{name}", revision, "/".join(folders))
    assert parse_address(str(address)) == address


def test_a_subfolder_is_a_source_of_its_own(hub, store):
    inner = {f"runs/final/{name}": data for name, data in checkpoint_files().items()}
    commit = hub.push("org/m", checkpoint_files(outer=True) | inner)
    checkpoint = fetch_checkpoint(store, source := resolve("https://huggingface.co/org/m/tree/main/runs/final"))
    assert (source.name, checkpoint.sha256, len(read_shapes(source))) == ("m-runs-final", HASHES, 2)
    assert {path.name for path in checkpoint.folder.iterdir()} == {*HASHES, "step.json"}
    assert SourceEntry.of_checkpoint(checkpoint).pinned == source.pinned == f"org/m/runs/final@{commit}"
    with pytest.raises(InputError, match="Did you mean runs/final"):
        resolve("org/m/runs/fnal")


def test_a_trainers_folder_names_its_last_checkpoint(tmp_path):
    for step in (500, 1000):
        write_files(
            tmp_path / f"checkpoint-{step}", checkpoint_files() | {"optimizer.pt": b"x", "training_args.bin": b""}
        )
    with pytest.raises(InputError, match=r"such as .*/checkpoint-1000\."):
        resolve(tmp_path)
    assert resolve(tmp_path / "checkpoint-1000").files.keys() == HASHES.keys()


def test_a_path_may_have_spaces_accents_a_tilde_and_a_slash(tmp_path, monkeypatch, store):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_files(tmp_path / "mes modèles" / "été 2", checkpoint_files())
    checkpoint = fetch_checkpoint(store, resolve("~/mes modèles/été 2/"))
    assert (checkpoint.name, checkpoint.sha256) == ("été 2", HASHES)


@pytest.fixture
def cached(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    commit = hub.push("org/m", checkpoint_files())
    return commit, snapshot_download("org/m", cache_dir=tmp_path / "cache")


def test_a_hub_cache_snapshot_is_named_after_its_model(cached, store, tmp_path):
    for folder in (cached[1], tmp_path / "cache" / "models--org--m"):
        checkpoint = fetch_checkpoint(store, resolve(folder))
        assert (checkpoint.name, checkpoint.sha256) == ("m", HASHES)


def test_offline_the_hub_cache_is_used(cached, store, monkeypatch, caplog):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with caplog.at_level("INFO"):
        checkpoint = fetch_checkpoint(store, resolve("org/m@main"))
    assert (checkpoint.source.pinned, checkpoint.sha256) == (f"org/m@{cached[0]}", HASHES)
    assert "cannot be reached" in caplog.text


def test_offline_an_earlier_download_is_used_or_an_error_says_there_is_none(hub, store, monkeypatch):
    monkeypatch.setenv("QUANTSHIP_HOME", str(store.home))
    hub.push("org/own", checkpoint_files())
    first = fetch_checkpoint(store, resolve("org/own"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    again = fetch_checkpoint(store, resolve("org/own"))
    assert (again.source.pinned, again.folder, len(read_shapes(again.source))) == (first.source.pinned, first.folder, 2)
    for other in ("org/other", "org/own@v2"):
        with pytest.raises(UnreachableError, match="no complete copy"):
            resolve(other)


def test_without_a_network_only_the_revision_that_is_asked_for_is_used(hub, store, monkeypatch):
    monkeypatch.setenv("QUANTSHIP_HOME", str(store.home))
    old, new = (hub.push("org/own", checkpoint_files(step=step)) for step in (1, 2))
    for name in ("org/own@main", f"org/own@{old}"):
        fetch_checkpoint(store, resolve(name))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    commits = [resolve(f"org/own{end}").location.commit for end in ("", "@main", f"@{old[:8]}")]
    assert commits == [new, new, old]


def test_a_stale_index_is_ignored_and_a_missing_one_is_written(store, tmp_path):
    index = "model.safetensors.index.json"
    stale = {index: b'{"weight_map": {"w": "model-1-of-2.safetensors"}}'}
    assert list(resolve(write_files(tmp_path / "whole", checkpoint_files() | stale)).files) == sorted(HASHES)
    shards = {f"model-{n}-of-2.safetensors": safetensors({f"w{n}": [4]}) for n in (1, 2)}
    (write_files(tmp_path / "parts", checkpoint_files() | shards) / "model.safetensors").unlink()
    checkpoint = tidy_checkpoint(store, fetch_checkpoint(store, resolve(tmp_path / "parts")), pytest.fail)
    assert json.loads(checkpoint.path(index).read_text())["weight_map"] == dict(zip(("w1", "w2"), shards, strict=True))
    assert (index in checkpoint.as_given.sha256, (tmp_path / "parts" / index).exists()) == (False, False)


@pytest.mark.parametrize("code", [{"own.py": b""}, {"tokenizer_config.json": b'{"auto_map": {"A": "x/y--own.T"}}'}])
def test_code_is_allowed_only_of_the_sources_that_the_recipe_names(hub, code):
    settings = SourceSettings(allow_code=True, code_from="Org/*")
    for repo, files in {"org/m": code, "other/plain": {}, "other/draft": code}.items():
        hub.push(repo, checkpoint_files() | files)
    assert code.keys() <= resolve_source("org/m", settings).files.keys()
    assert resolve_source("other/plain", settings).name == "plain"
    with pytest.raises(InputError, match="other/draft has custom code"):
        resolve_source("other/draft", settings)


def test_headers_are_read_from_a_server_that_ignores_range_requests(hub):
    hub.push("org/m", checkpoint_files())
    hub.takes_ranges = False
    assert read_shapes(resolve("org/m"))["model.embed_tokens.weight"] == (100, 256)


def test_a_header_on_the_hub_is_requested_once(hub):
    hub.push("org/m", checkpoint_files())
    source = open_source("org/m", SourceSettings())
    requests = hub.requests.total()
    assert read_shapes(source)["model.embed_tokens.weight"] == (100, 256)
    assert hub.requests.total() == requests
