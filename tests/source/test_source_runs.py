"""The source's answers, embeddings and reranking scores, by layer, against the whole model in transformers."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from quantship.core.process import tool_environment
from quantship.core.toolchain import script_environment

pytestmark = [pytest.mark.real, pytest.mark.long]
# Dense; with its own code; with experts; and with Mamba's state in its cache.
MODELS = ("neox", "deci", "laguna", "nemotron-h")


@pytest.fixture(scope="module")
def results(modelopt, tiny, tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("source runs"), Path(__file__).with_name("compare_source_runs.py")
    with script_environment() as imports:
        command = [modelopt.python, script, folder, *(tiny[name] for name in MODELS)]
        subprocess.run(command, env=tool_environment(imports | {"HF_MODULES_CACHE": str(folder)}), check=True)
    return json.loads((folder / "result.json").read_text())


def assert_same(result, key):
    """A float32 product may round differently on weights that are mapped from the file."""
    by_layer, whole = (np.concatenate(result[way][key]) for way in ("by layer", "whole"))
    assert by_layer == pytest.approx(whole, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("name", MODELS)
def test_the_answers_equal_the_whole_models_and_a_layer_is_read_once_for_each_position(results, name):
    result = results[f"tiny-{name}"]
    assert result["by layer"] == result["whole"] and len(set(result["whole"]["answers"])) == 3
    assert result["reads of a layer"] == 5


@pytest.mark.parametrize("name", ["bert", "qwen"])
def test_the_embeddings_equal_the_whole_models_and_a_layer_is_read_once(results, name):
    result = results[f"{name} embeddings"]
    assert_same(result, "rows")
    assert len(set(map(tuple, result["whole"]["rows"]))) == 3
    assert result["reads of a layer"] == 1


@pytest.mark.parametrize(("name", "passes"), [("bert", 2), ("qwen", 1)])
def test_a_rerankers_scores_equal_the_whole_models(results, name, passes):
    result = results[f"{name} scores"]
    rows, with_one_type = result["whole"]["rows"], result["whole"].get("with_one_type")
    assert_same(result, "rows")
    assert [len(set(row)) for row in result["by layer"]["rows"]] == [2, 3]
    assert result["reads of a layer"] == passes
    assert with_one_type != rows and bool(with_one_type) == (name == "bert")
    if with_one_type:
        assert_same(result, "with_one_type")
