"""The stage on a live vLLM, which serves the base model and then the merged adapter."""

import json
import shutil
from dataclasses import replace

import pytest

from quantship.api.formats import Context
from quantship.api.stages import Origin, Trial
from quantship.engines.vllm.engine import VLLM
from quantship.pipeline.base_model import find_base
from quantship.pipeline.build import load_checkpoint
from quantship.recipe.model import Recipe
from quantship.recipe.profile import Profile
from quantship.registry import BASELINE_FORMAT
from quantship.source.mends import open_source
from quantship.source.safetensors_file import read_tensors, write_tensors
from quantship.stages.fine_tune.stage import FineTuneStage
from quantship.stages.gate import Gate
from tests.conftest import link_user_toolchain
from tests.support.adapters import talking_adapter_files
from tests.support.files import write_files
from tests.support.toolchains import ensure_rig

pytestmark = [pytest.mark.real, pytest.mark.live_vllm]
# The context is shorter than the stage's usual windows.
PROFILE = Profile(args=("--enforce-eager", "--dtype", "float32", "--max-model-len", "128", "--max-num-seqs", "2"))


@pytest.fixture
def base(tiny, tmp_path):
    """The talking model with one attention head of 64 channels. The rig has no kernel for heads of 32."""
    folder = shutil.copytree(tiny["talking"], tmp_path / "base")
    tensors = read_tensors([tiny["talking"] / "model.safetensors"])
    widened = {name: tensors[name.replace("k_proj", "q_proj").replace("v_proj", "o_proj")] for name in tensors}
    write_tensors(folder / "model.safetensors", widened)
    config = json.loads((folder / "config.json").read_bytes()) | {"num_attention_heads": 1, "head_dim": 64}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_vllm_shows_the_difference_between_a_fine_tune_and_its_base(store, base, modelopt, user_toolchains, tmp_path):
    rig = link_user_toolchain(user_toolchains, ensure_rig)
    recipe = Recipe.model_validate({"vllm": {"command": [rig]}, "evaluation": {"positions": 256}})
    adapter = write_files(tmp_path / "terse", talking_adapter_files())
    context = Context(store, recipe)
    checkpoint = load_checkpoint(context, open_source(str(adapter), recipe.source, [str(base)]))
    origin = Origin(
        checkpoint, lambda: modelopt, False, find_base(replace(context, checkpoint=checkpoint), BASELINE_FORMAT)
    )
    gate, server = Gate(store, recipe.gate, origin, [FineTuneStage()]), VLLM.server(checkpoint, PROFILE, context)
    with server.in_use():
        of_source, baseline = gate.baseline(Trial("BF16", server), None)
        report = gate.variant(Trial("BF16", server), baseline)
    assert (of_source.not_run, report.not_run) == ((), ())
    assert "differs most from its base model" in of_source.findings[0].message
    assert (report.passed, report.metrics[0].value) == (True, pytest.approx(1, abs=0.01))
