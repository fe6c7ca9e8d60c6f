import subprocess
from pathlib import Path

import numpy as np
import pytest

from quantship.core.process import tool_environment
from quantship.core.toolchain import script_environment

pytestmark = [pytest.mark.real, pytest.mark.parametrize("name", ["NVFP4", "FP8"])]


@pytest.fixture(scope="module")
def samples(llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("experts") / "samples.npz"
    with script_environment() as env:
        command = [llama.python, Path(__file__).with_name("round_experts.py"), path]
        subprocess.run(command, env=tool_environment(env), check=True)
    return dict(np.load(path))


def errors(samples, key):
    """Each expert's expected squared error in its outputs, on inputs that calibration has not seen."""
    return np.square((samples[key] - samples["weights"]) @ samples["mixings"].transpose(0, 2, 1)).sum((1, 2))


def test_a_batch_is_rounded_as_well_as_each_expert_alone(samples, name):
    assert errors(samples, f"{name} batch") == pytest.approx(errors(samples, f"{name} alone"), rel=0.05)


def test_an_expert_without_tokens_gains_from_its_layer_and_a_busy_one_from_its_own(samples, name):
    own, layer, plain = (errors(samples, f"{name} {way}") for way in ("batch", "layer", "plain"))
    assert (own < 0.7 * plain).all()
    assert (own[2:] < 0.95 * layer[2:]).all()


def test_bfloat16_holds_the_rounded_weights_exactly(samples, name):
    assert np.array_equal(samples[f"{name} batch"].ravel(), samples[f"{name} in 16 bits"].ravel())
