"""The flags that quantship chooses, from `plan` through a start and a retry to the manifest, the card and `serve`."""

import json
import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

from quantship.api.formats import Context
from quantship.api.serve import ServeQuestion
from quantship.core.errors import ToolError
from quantship.core.step import StoredFile
from quantship.core.store import Store
from quantship.engines.vllm.command import size_weights
from quantship.engines.vllm.engine import VLLM
from quantship.engines.vllm.recipe import render_vllm_recipe
from quantship.engines.vllm.recipe_chosen import add_chosen_flags
from quantship.engines.vllm.recipe_schema import VllmRecipe
from quantship.engines.vllm.server import VllmServer
from quantship.engines.vllm.toolchain import Vllm
from quantship.formats.modelopt.estimate import size_checkpoint
from quantship.formats.modelopt.export import Export
from quantship.manifest.local import find_released
from quantship.memory.machines import machine_for
from quantship.pipeline.evaluate import Evaluation, Serving, gate_profiles
from quantship.pipeline.plan import Engines
from quantship.pipeline.serve import released_server
from quantship.recipe.model import Recipe, VllmOrigin
from quantship.recipe.profile import Chosen, Profile, profiles_for
from quantship.serving.server import Needs, Traits
from quantship.source.checkpoint import Checkpoint
from quantship.source.source import resolve_source
from quantship.source.tensors import read_entries, read_shapes
from quantship.stages.trial import Lineup
from tests.engines.profile.samples import FACTS
from tests.engines.test_vllm_server import LAST_LINE, SCRIPTED, WORKER, measure
from tests.engines.test_vllm_sizing import MAMBA, OOM
from tests.memory.ultra import write_source
from tests.pipeline.test_served import edited_run, release_with
from tests.support.gpus import simulate_machine
from tests.support.real_shapes import write_real_shape

pytestmark = pytest.mark.slow

DEFAULT = next(profiles_for(Recipe().serve.vllm, "NVFP4", None))
SIZES = ("--tensor-parallel-size", "2", "--max-model-len", "32768", "--max-num-seqs", "64")
PARSERS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
PASSED = DEFAULT.with_chosen(Chosen(args=(*SIZES, *PARSERS), env={"MAX_JOBS": "3"}, replaces=DEFAULT.args))


def failure(message):
    return {"log": WORKER + message + LAST_LINE, "exit": 1}


def reasons(text):
    """A start after which the parser returns reasoning, where `text` is the prompt's end and the answer's start."""
    chat = {"prompt_token_ids": [1], "choices": [{"message": {"reasoning": "17 times"}, "token_ids": [2]}]}
    return {"answers": {"/v1/chat/completions": chat, "/detokenize": {"prompt": text}}}


@pytest.fixture
def hybrid(tmp_path, store, monkeypatch):
    """Makes servers of a hybrid 27B on two H100s. `starts` are what the scripted vLLM does at each start."""
    source = resolve_source(str(write_real_shape(tmp_path, "qwen3.5-27b")), Recipe().source)
    checkpoint = Checkpoint(source, source.location, dict.fromkeys(source.files, ""))
    vllm = Vllm(VllmOrigin(command=(sys.executable, "-S", str(SCRIPTED))), "0.35.0", "key")
    record = tmp_path / "starts.jsonl"
    monkeypatch.delenv("MAX_JOBS", raising=False)

    def make(*starts):
        monkeypatch.setenv("SCRIPT", json.dumps({"record": str(record), "starts": starts}))
        return VllmServer(vllm, checkpoint, Recipe(), DEFAULT, None, store)

    make.starts = lambda: [json.loads(line) for line in record.read_text().splitlines()]
    with simulate_machine("2xh100"):
        yield make


def test_the_server_starts_with_the_command_that_was_planned(hybrid, store):
    server = hybrid()
    measure(store, server)
    model, traits = size_weights(server.weights.source), replace(server.traits(), context_tokens=262144)
    planned = VLLM.plan_server(ServeQuestion(model, traits, DEFAULT, Recipe(), machine_for("2xh100"), Needs(8)))
    (start,) = hybrid.starts()
    assert start["argv"][2:-6] == list(planned.args) == [*server.served_profile.args, "--enable-prompt-tokens-details"]
    assert planned.env.items() <= start["env"].items()
    assert server.served_profile.value_of("--reasoning-parser") == "qwen3"
    assert server.traits().context_tokens == server.served_profile.number_of("--max-model-len")
    assert [server.has_room_for(Needs(648, slots=slots)) for slots in (16, 1024)] == [True, False]


def test_a_second_start_is_smaller_and_a_rerun_still_knows_its_flags(hybrid, store):
    server = hybrid(failure(MAMBA.replace("51", "20")))
    with server.in_use():
        measure(store, server)
    first, second = (Profile(args=start["argv"]).number_of("--max-num-seqs") for start in hybrid.starts())
    assert first > second == server.served_profile.number_of("--max-num-seqs") == 16
    assert server.served_profile.chosen.is_retry
    again = hybrid()
    measure(store, again)
    assert (again.served_profile, len(hybrid.starts())) == (server.served_profile, 2)


def test_the_gpus_of_the_second_start_are_the_ones_counted(hybrid, store):
    server = hybrid(failure(OOM))
    assert server.gpu_use()[0] == 1
    measure(store, server)
    assert server.gpu_use()[0] == 2


def test_a_second_failure_is_reported_for_its_own_cause_and_not_remembered(hybrid, store):
    with pytest.raises(ToolError, match="ran out of memory"):
        measure(store, hybrid(failure(MAMBA.replace("51", "20")), failure(OOM)))
    assert (len(hybrid.starts()), hybrid().served_profile.chosen.is_retry) == (2, False)


def test_a_chosen_parser_that_vllm_refuses_is_dropped(hybrid, store):
    server = hybrid(failure("TypeError: --reasoning-parser qwen3 cannot be used with the tokenizer of 'm': no token"))
    measure(store, server)
    assert ["--reasoning-parser" in start["argv"] for start in hybrid.starts()] == [True, False]


@pytest.mark.parametrize(
    ("text", "parsers"),
    [("assistant\n<think>\n17 times", [True]), ("assistant\n17 times", [True, False])],
    ids=["thinks", "answers at once"],
)
def test_only_a_model_that_thinks_keeps_the_reasoning_parser(hybrid, store, text, parsers):
    measure(store, hybrid(reasons(text)))
    assert ["--reasoning-parser" in start["argv"] for start in hybrid.starts()] == parsers
    served = hybrid().served_profile
    assert ("--reasoning-parser" in served.args, "--tool-call-parser" in served.args) == (parsers[-1], True)


def test_the_thinking_server_starts_with_all_that_earlier_starts_have_changed(hybrid, store):
    server = hybrid(failure(MAMBA.replace("51", "20")), reasons("assistant\n17 times"))
    measure(store, server)
    measure(store, server.with_forced_thinking())
    *_, last, forced = (start["argv"][2:-7] for start in hybrid.starts())
    assert forced == [*last, "--default-chat-template-kwargs", '{"enable_thinking": true}']
    assert (Profile(args=forced).number_of("--max-num-seqs"), "--reasoning-parser" in forced) == (16, False)
    assert hybrid().with_forced_thinking().inputs() == server.with_forced_thinking().inputs()


def test_a_vision_model_without_a_chat_template_keeps_room_for_its_encoder(hybrid, monkeypatch):
    with_template = hybrid()._question.traits
    monkeypatch.setattr(Checkpoint, "has_chat_template", False)
    server = hybrid()
    assert (with_template.can_see, server._question.traits.can_see, server.traits().can_see) == (True, True, False)


def test_a_cpu_build_gets_no_gpu_sizes_and_is_not_reported_as_the_gpu(hybrid):
    gpu = hybrid()
    cpu = VllmServer(replace(gpu.vllm, version="0.16.0+cpu"), gpu.weights, Recipe(), DEFAULT)
    assert (cpu.target, cpu.gpu_use(), cpu.served_profile.value_of("--max-model-len")) == ("cpu", (0, None), "auto")
    assert cpu.served_profile.value_of("--gpu-memory-utilization") is None


def test_the_control_without_flags_keeps_the_sizes_and_loses_the_parsers(hybrid):
    server = hybrid()
    bare = server.with_default_flags()
    assert bare.served_profile.args == server.served_profile.args[: server.served_profile.args.index(PARSERS[0])]
    assert bare.with_default_flags() is None


def test_the_card_and_serve_use_the_flags_that_passed_on_the_same_gpus(release_factory, monkeypatch):
    vllm = Vllm(VllmOrigin(), "0.35.0", "key")
    monkeypatch.setattr("quantship.engines.vllm.engine.ensure_vllm", lambda *_: vllm)
    run = {"engine": "vllm", "target": "h100", "profile": PASSED, "machine": machine_for("2xh100")}
    path = release_with(release_factory, "NVFP4", **run)
    assert f"vllm serve . {' '.join((*SIZES, *PARSERS))}" in (path / "README.md").read_text()

    def serve(gpus):
        with simulate_machine(gpus):
            return released_server(Store(release_factory.home), find_released(path), None, None, None).served_profile

    assert serve("8xh100") == PASSED
    assert serve("h100").parallel_sizes() == (1, 1, 1)
    with edited_run(path) as run:
        for part in (run["profile"], run["profile"]["chosen"]):
            part["args"] = ["--trust-remote-code", *part["args"]]
            part["env"]["LD_PRELOAD"] = "own.so"
    assert serve("8xh100") == PASSED


@pytest.mark.parametrize(("profile", "parsers"), [(PASSED, ["hermes", None]), (DEFAULT, [None, None])])
def test_serve_on_other_gpus_has_only_the_parsers_that_passed(release_factory, monkeypatch, profile, parsers):
    monkeypatch.setattr("quantship.engines.vllm.engine.ensure_vllm", lambda *_: Vllm(VllmOrigin(), "0.35.0", "key"))
    monkeypatch.setattr("quantship.engines.vllm.command.find_parsers", lambda *_: {"reasoning": "qwen3"})
    run = {"engine": "vllm", "target": "h100", "profile": profile, "machine": machine_for("2xh100")}
    released = find_released(release_with(release_factory, "NVFP4", **run))
    with simulate_machine("b200"):
        served = released_server(Store(release_factory.home), released, None, None, None).served_profile
    assert [served.value_of(flag) for flag in ("--tool-call-parser", "--reasoning-parser")] == parsers


def test_the_vllm_recipe_has_the_sizes_for_their_hardware_and_the_parsers_for_all():
    serving = add_chosen_flags(Recipe().serve.vllm, [SimpleNamespace(profile=PASSED, target="h100")])
    recipe = yaml.safe_load(render_vllm_recipe(FACTS, serving, ["h100", "b200"]))
    VllmRecipe.model_validate(recipe)
    assert recipe["model"]["base_args"] == ["--max-num-seqs", "64", *PARSERS, "--max-model-len", "auto"]
    variant = recipe["variants"]["default"]
    assert variant["tp"] == {"h100": 2}
    assert variant["hardware_overrides"] == {"h100": {"extra_args": list(SIZES), "extra_env": {"MAX_JOBS": "3"}}}


def test_a_run_records_the_flags_of_the_last_start(hybrid, store):
    server = hybrid(failure(MAMBA.replace("51", "20")), failure(OOM))
    evaluation = Evaluation(Context(store, Recipe()), Engines("h100", ("vllm",), ()), ("BF16",))
    serving = Serving("vllm", "0.35.0", Lineup("BF16", "h100", Recipe().serve.vllm, "first"), lambda *_: server)
    (run,), _ = gate_profiles(evaluation, serving)
    assert (run.profile.number_of("--max-num-seqs"), run.profile.as_written()) == (16, DEFAULT)
    assert "ran out of memory" in run.error.cause


def test_an_export_on_disk_gets_the_flags_that_were_planned_from_its_source(tmp_path):
    source = resolve_source(str(write_real_shape(tmp_path, "llama-70b")), Recipe().source)
    shapes, types = read_shapes(source), {}
    for name, shape in dict(shapes).items():
        if ".mlp." in name:
            rows, columns = shape
            shapes |= {name: (rows, columns // 2), f"{name}_scale": (rows, columns // 16), f"{name}_scale_2": ()}
            types |= {name: "U8", f"{name}_scale": "F8_E4M3", f"{name}_scale_2": "F32"}
    config = {**source.config, "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    folder = write_source(tmp_path / "export", config, shapes, types)
    weights = folder / "model.safetensors"
    end = max(entry["data_offsets"][1] for entry in json.loads(weights.read_bytes()[8:]).values())
    os.truncate(weights, weights.stat().st_size + end)
    files = {path.name: StoredFile(path, path.stat().st_size, "") for path in folder.iterdir()}
    predicted = size_checkpoint("NVFP4", source, read_entries(source), Recipe().modelopt)
    with simulate_machine("8xh100") as machine:
        server = VllmServer(Vllm(VllmOrigin(), "0.35.0", "key"), Export("m", "NVFP4", folder, files), Recipe(), DEFAULT)
        question = ServeQuestion(predicted, Traits(131072, False, False), DEFAULT, Recipe(), machine, None)
        assert server.served_profile.args == VLLM.plan_server(question).args
    assert server.served_profile.parallel_sizes() == (2, 1, 1)
