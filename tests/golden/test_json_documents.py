"""Scripts read `--json`, so every key that a released quantship printed must still be printed.

f352727/json-keys.yaml lists the keys that f352727 printed in the scenarios below.
"""

import json
from pathlib import Path

import pytest
import yaml

from quantship.stages.speed import requests as stream
from tests.memory.headers import uniform, write_header
from tests.support.fake_release import GGUF, publish, run_cli
from tests.support.scripted_models import answer_well
from tests.support.scripted_server import ScriptedServer, Turn

pytestmark = pytest.mark.slow
KEYS = Path(__file__).parent / "f352727" / "json-keys.yaml"


def keys_of(value, key=""):
    if isinstance(value, dict):
        for name, inner in value.items():
            yield f"{key}.{name}"
            yield from keys_of(inner, f"{key}.{name}")
    elif isinstance(value, list):
        for item in value:
            yield from keys_of(item, f"{key}[]")


def printed(*arguments):
    return run_cli(*arguments, "--json").document


def documents(release_factory, monkeypatch):
    """Yields the name of each command with what it prints."""
    first = release_factory.release("Q4_K_M", "Q2_K", failing={"Q2_K": "kld"})
    second = release_factory.release("Q4_K_M", "Q8_0", seed=1)
    yield "release", json.loads(json.dumps(first.document()))
    yield "compare", printed("compare", first.manifest.release, second.manifest.release)
    yield "publish", publish(second).document
    yield "withdraw", printed("withdraw", GGUF, "Q8_0")
    (first.folder / "README.md").unlink()
    yield "verify", printed("verify", first.folder)
    yield "gc", printed("gc", "--keep", 1, "--dry-run")
    yield "doctor", printed("doctor")
    yield "plan", printed("plan", "org/m", "--estimate")
    yield "an error", printed("plan", "org/absent")
    header = write_header(release_factory.scratch / "m-F16.gguf", "llama", *uniform(8), sparse=False)
    yield "fit", printed("fit", header, "--gpus", "2x24GiB")
    with ScriptedServer(answer_well) as server:
        yield "check", printed("check", "--endpoint", server.url, "--depth", "quick")
    monkeypatch.setattr(stream, "_BURST_SHARE", 0)  # a scripted server answers faster than any model
    with ScriptedServer(lambda body: Turn("word " * 99), word_s=0.002) as server:
        sizes = ("--prompt-tokens", 64, "--output-tokens", 8, "--streams", 2, "--prompt-lengths", 32)
        yield "bench", printed("bench", "--endpoint", server.url, *sizes)


def test_every_key_is_still_printed(release_factory, monkeypatch):
    keys = {name: set(keys_of(document)) for name, document in documents(release_factory, monkeypatch)}
    released = yaml.safe_load(KEYS.read_bytes())
    assert [f"{name}: {key}" for name in released for key in released[name] if key not in keys[name]] == []
