"""The loop that calibration runs over the layers, and the choice of the device for them."""

import json
import subprocess
from pathlib import Path

import pytest

from quantship.core.process import tool_environment
from quantship.core.toolchain import script_environment

pytestmark = [pytest.mark.real, pytest.mark.long]


@pytest.fixture(scope="module")
def result(modelopt):
    with script_environment() as imports:
        command = [modelopt.python, Path(__file__).with_name("run_layers.py")]
        output = subprocess.run(command, env=tool_environment(imports), check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def test_a_hybrid_vision_models_layer_keeps_no_state_between_two_runs_of_a_call(result):
    assert result["same"] == [True] * 4


def test_the_page_cache_does_not_keep_the_layers_off_an_integrated_gpu(result):
    assert (result["integrated"], result["discrete"]) == (True, False)
