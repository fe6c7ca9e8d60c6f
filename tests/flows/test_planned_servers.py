"""A release starts the servers that `plan` showed, and no others."""

import pytest
import yaml

from quantship.engines.vllm.server import VllmServer
from quantship.engines.vllm.toolchain import Vllm
from quantship.flows.release import release
from quantship.memory.machines import machine_for
from quantship.pipeline.estimate.sizes import estimate_release
from quantship.pipeline.plan import read_request
from quantship.recipe.model import VllmOrigin
from quantship.recipe.profile import profiles_for
from quantship.serving import owned
from quantship.serving.launch import private_address
from quantship.serving.server import Needs
from quantship.source.checkpoint import Checkpoint
from tests.support.fake_release import run_cli
from tests.support.gpus import simulate_machine
from tests.support.real_shapes import recipe_for, write_real_shape
from tests.support.releases import QUICK

RECIPE = {
    "variants": ["Q8_0"],
    "calibration": {"tokens": 1024},
    "evaluation": {"positions": 256},
    "gguf": {"imatrix": "none"},
    "gate": {"probes": "sky", "answer_tokens": 32, "transformers": False},
    "benchmark": QUICK["benchmark"] | {"streams": [2, 8], "prompt_lengths": [16, 64]},
    "serve": {
        "llama_cpp": {
            "args": ["-ctk q8_0"],
            "speculative": {"lookup": {"method": "ngram", "tokens": 3}},
            "profiles": {"default": {}, "lookup": {"speculative": "lookup", "required": False}},
        }
    },
}


@pytest.mark.real
@pytest.mark.long
def test_a_release_starts_exactly_the_planned_commands(llama, tiny, in_prefect, tmp_path, monkeypatch):
    def record(job, launch):
        _, _, path, *args = map(str, launch.command)
        variant = next(name for name in ("BF16", "Q8_0") if path.endswith(f"-{name}.gguf"))
        if (entry := (variant, args[: args.index("--alias")], dict(launch.env))) not in started:
            started.append(entry)
        return start_server(job, launch)

    started, start_server = [], owned.start_server
    monkeypatch.setattr(owned, "start_server", record)
    monkeypatch.setenv("QUANTSHIP_HOME", str(tmp_path / "home"))
    (recipe := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    planned = run_cli("plan", tiny["talking"], "--recipe", recipe, "--estimate", "--json").document["serve"]
    release(str(tiny["talking"]), str(recipe))
    assert started == [(each["variant"], each["args"], each["env"]) for each in planned]
    assert {(each["profile"], each["purpose"]) for each in planned} == {
        *((profile, "gate") for profile in ("default", "exact", "lookup")),
        *((profile, "benchmark") for profile in ("default", "lookup")),
    }


@pytest.mark.parametrize(("model", "spec"), [("qwen3.5-27b", "dgx-spark"), ("laguna-s-2.1", "8xh100")])
def test_vllm_serves_the_source_on_that_machine_with_the_planned_commands(model, spec, tmp_path, monkeypatch):
    for name in ("MAX_JOBS", "VLLM_HOST_IP"):
        monkeypatch.delenv(name, raising=False)
    folder = write_real_shape(tmp_path, model, stacks_experts=True)
    request = read_request(str(folder), recipe_for(model), ["NVFP4"], None, None, False)
    servers = estimate_release(request.on_another_machine(machine_for(spec))).servers
    planned = [each.command for each in servers if each.variant == "BF16"]
    checkpoint = Checkpoint(request.source, folder, dict.fromkeys(request.source.files, ""))
    vllm, recipe = Vllm(VllmOrigin(command=("vllm",)), "0.35.0", "key"), request.recipe
    with simulate_machine(spec):
        profiles = profiles_for(recipe.serve.vllm, "BF16", spec.removeprefix("8x"))
        real = [VllmServer(vllm, checkpoint, recipe, profile) for profile in profiles]
        real += list(filter(None, (server.with_forced_thinking() for server in real)))
        for server, command in zip(real, planned, strict=True):
            with server.launch(private_address(), tmp_path, Needs(8192)) as launch:
                assert (tuple(launch.command[3:-6]), command.env.items() <= launch.env.items()) == (command.args, True)
    assert len(planned) == 2
