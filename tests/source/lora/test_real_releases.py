"""A tiny adapter as the source of `release` and `verify --deep`, with the real tools."""

import json

import pytest

from tests.support.adapters import talking_adapter_files
from tests.support.files import write_files
from tests.support.releases import BRIEF

pytestmark = [pytest.mark.real, pytest.mark.long]
SMALL = BRIEF | {"calibration": {"tokens": 1024}, "evaluation": {"positions": 256}}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    files = talking_adapter_files(base_model_name_or_path="/workspace/models/talking")
    return write_files(tmp_path_factory.mktemp("runs") / "terse" / "checkpoint-50", files)


@pytest.fixture(scope="module")
def release(session, tiny, adapter):
    result = session.release(adapter, "--base", tiny["talking"], "--quant", "NVFP4", "--depth", "static", recipe=SMALL)
    assert result.status == 0, result.stderr
    return result


def test_an_adapter_is_released_in_nvfp4_as_a_whole_model(release, tiny, adapter):
    assert release.variants["NVFP4"]["released"]
    assert {"merge", "audit NVFP4", "load NVFP4_GGUF"} <= {step["step"] for step in release.document["steps"]}
    files = {path.name: path.read_bytes() for path in release.folder.iterdir() if path.is_file()}
    assert (release.folder.name, [name for name in files if "adapter" in name]) == ("terse-NVFP4", [])
    assert files["tokenizer.json"] == (tiny["talking"] / "tokenizer.json").read_bytes()
    source = json.loads(files["manifest.json"])["source"]
    assert (source["is_adapter"], source["base"]["name"]) == (True, "base")
    private = (str(adapter.parent), tiny["talking"].name, "/workspace")
    assert [name for name, data in files.items() if any(text.encode() in data for text in private)] == []


def test_a_deep_verification_finds_the_fine_tune_in_the_export(session, release, tiny, adapter):
    arguments = ("--source", adapter, "--base", tiny["talking"], "--recipe", session.recipe_file(SMALL))
    result = session.run("verify", release.folder, "--deep", "--json", *arguments)
    assert result.status == 0, result.stderr
    (summary,) = (finding["message"] for finding in result.document["findings"] if finding["check"] == "gate")
    assert summary.startswith("NVFP4: pass with --depth quick") and "fine_tune" not in summary
    assert [finding for finding in result.document["findings"] if finding["check"] in ("source", "fine_tune")] == []
