"""The source, run with one layer in memory at a time, against the whole model in transformers."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from quantship.core.process import tool_environment
from quantship.core.toolchain import script_environment
from quantship.source.safetensors_file import read_tensors, write_tensors

pytestmark = [pytest.mark.real, pytest.mark.long]
# Dense; with its own code; with experts that transformers stacks; and with Mamba, experts and renamed tensors.
MODELS = ("neox", "deci", "laguna", "nemotron-h")
MATRIX = "model.layers.1.self_attn.o_proj.weight"


@pytest.fixture(scope="module")
def results(modelopt, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("layered")
    tensors = read_tensors([tiny["laguna"] / "model.safetensors"])
    damaged = {
        "missing": {name: tensor for name, tensor in tensors.items() if name != MATRIX},
        "short": tensors | {MATRIX: tensors[MATRIX].rows(0, 32)},
    }
    for name, kept in damaged.items():
        write_tensors(shutil.copytree(tiny["laguna"], folder / name) / "model.safetensors", kept)
    models = [*(tiny[name] for name in MODELS), *(folder / name for name in damaged)]
    with script_environment() as imports:
        command = [modelopt.python, Path(__file__).with_name("compare_layered.py"), folder / "result.json", *models]
        subprocess.run(command, env=tool_environment(imports | {"HF_MODULES_CACHE": str(folder)}), check=True)
    return json.loads((folder / "result.json").read_text())


@pytest.fixture(params=MODELS)
def result(request, results):
    return results[f"tiny-{request.param}"]


def test_the_logits_equal_the_whole_models(result):
    assert result["spread"] > 0.1
    assert (result["difference"], result["difference in memory"]) == (0, 0)


def test_each_layer_is_read_once_for_all_chunks_and_held_alone(result):
    assert (result["extra reads"], result["most held"]) == (0, 1)


def test_a_layer_that_is_loaded_alone_has_the_whole_models_weights_and_types(result):
    assert result["loads as the whole"]


def test_an_error_in_one_chunk_is_raised_and_ends_the_others(result):
    assert result["failure"] == "raised"


def test_a_missing_or_misshapen_matrix_is_refused_by_name(results):
    assert results["missing"] == {"refusal": f"the checkpoint has no weights for {MATRIX}"}
    assert results["short"] == {"refusal": f"{MATRIX} has the shape [32, 128], but the config gives [64, 128]"}
