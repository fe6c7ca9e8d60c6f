"""Both kinds of task on the 135M, in the real engines."""

import json
from dataclasses import replace

import pytest

from quantship.api.formats import Context
from quantship.api.stages import Trial
from quantship.engines.llama_cpp.server import LlamaServer
from quantship.engines.vllm.engine import VLLM
from quantship.formats.gguf.convert import convert
from quantship.recipe.model import Recipe
from quantship.recipe.profile import Profile
from quantship.source.checkpoint import fetch_checkpoint
from quantship.source.source import resolve_source
from quantship.stages.evals.stage import EvalsStage
from quantship.stages.gate import Gate
from tests.conftest import link_user_toolchain
from tests.support.files import write_files
from tests.support.releases import QUICK, SMOLLM
from tests.support.toolchains import ensure_rig

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("lm_eval")]
# The last item of each file expects a wrong answer.
ITEMS = {
    "choices": [
        {"query": "The capital of France is", "choices": ["a banana", "Paris"], "gold": 1},
        {"query": "Monday, Tuesday, Wednesday,", "choices": ["Thursday", "purple socks", "seven"], "gold": 0},
        {"query": "One, two, three, four,", "choices": ["five", "Belgian waffles"], "gold": 1},
    ],
    "endings": [
        {"context": "The Statue of Liberty is in New", "continuation": "York"},
        {"context": "To be or not to", "continuation": "juggle oranges"},
    ],
    "questions": [
        {"question": "What is the capital of France?", "answer": "Paris"},
        {"question": "What is the capital of Italy?", "answer": "Oslo"},
    ],
}
SCORES = {"choices": 2 / 3, "endings": 0.5, "questions": 0.5}


@pytest.fixture
def tasks(tmp_path):
    write_files(tmp_path, {f"{name}.jsonl": "\n".join(map(json.dumps, rows)).encode() for name, rows in ITEMS.items()})
    return [{"task": str(tmp_path / f"{name}.jsonl"), "generation": {"max_gen_toks": 16}} for name in ITEMS]


def test_check_scores_a_quant_against_its_source(default_release, session, tasks):
    recipe = session.recipe_file(QUICK | {"evals": tasks})
    named = (word for task in (tasks[0], tasks[2]) for word in ("--eval", task["task"]))
    file = default_release.variants["Q5_K_M"]["path"]
    result = session.run("check", file, "--source", SMOLLM, "--recipe", recipe, "--json", *named)
    assert result.status == 0, result.stderr
    evals = {each["task"]: each for each in result.document["evals"]}
    assert list(evals) == ["choices", "questions"]
    for name, each in evals.items():
        assert (each["n"], each["baseline"], each["value"]) == (len(ITEMS[name]), SCORES[name], SCORES[name])
        assert (each["verdict"], each["flips"]) == ("inconclusive", 0) and each["interval"][0] < 0 < each["interval"][1]
    assert default_release.variants["Q5_K_M"]["evals"] == []


@pytest.mark.live_vllm
def test_vllm_gives_the_scores_and_the_likelihoods_of_llama_cpp(store, llama, user_toolchains, tasks):
    rig = link_user_toolchain(user_toolchains, ensure_rig)
    recipe = Recipe.model_validate({"vllm": {"command": [rig]}, "evals": tasks})
    checkpoint = fetch_checkpoint(store, resolve_source(SMOLLM, recipe.source))
    profile = Profile(args=("--enforce-eager", "--dtype", "float32", "--max-model-len", "512", "--max-num-seqs", "4"))
    servers = (
        LlamaServer(llama, convert(store, llama, checkpoint, recipe)),
        VLLM.server(checkpoint, profile, replace(Context(store, recipe), checkpoint=checkpoint)),
    )
    gate, baseline = Gate(store, recipe.gate, None, [EvalsStage()], recipe), None
    for server in servers:
        with server.in_use():
            if baseline:
                report = gate.variant(Trial("FP8", server), baseline)
            else:
                _, baseline = gate.baseline(Trial("BF16", server), None)
    found = {each.task: (each.value, each.flips, each.baseline_engine) for each in report.evals}
    assert found == {name: (score, 0, "llama.cpp") for name, score in SCORES.items()}
    by_engine = {True: {}, False: {}}
    for path in store.home.glob("store/likelihoods/*/items.json"):
        by_engine["vllm" in path.parent.name] |= {key: value[0] for key, value in json.loads(path.read_bytes()).items()}
    assert len(by_engine[True]) == 9 and by_engine[True] == pytest.approx(by_engine[False], rel=0.02, abs=0.05)
