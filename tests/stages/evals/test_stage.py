"""The stage with the real lm-eval, on servers whose answers are scripted."""

import json
import re
import shutil
from contextlib import contextmanager
from dataclasses import replace

import httpx
import pytest

from quantship.api.stages import Trial
from quantship.core.errors import InputError
from quantship.core.process import Job
from quantship.core.progress import activity
from quantship.recipe.model import Recipe
from quantship.recipe.profile import Profile
from quantship.serving.client import Client
from quantship.serving.reply import Reply
from quantship.serving.server import Server, Traits
from quantship.stages.evals.harness import Harness
from quantship.stages.evals.stage import EvalsStage
from quantship.stages.evals.tasks import list_tasks
from quantship.stages.gate import Gate
from tests.support.files import write_files
from tests.support.gpus import gpu, simulate_gpus
from tests.support.scripted_server import ScriptedServer, Turn

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("lm_eval")]
CHAT = Traits(context_tokens=16384, is_chat=True, can_see=False, chat_template="plain")
SUMS = [
    {"question": f"What is {number} plus 1000?", "answer": f"Add them.\n#### {number + 1000}"} for number in range(400)
]


class Adder(Server):
    """Adds 1000 to the last number that it is asked about, but for those where `is_wrong` holds."""

    engine = "scripted"

    def __init__(self, variant, is_wrong=lambda number: False, traits=CHAT, turn=Turn, target="cpu"):
        super().__init__("adder", variant, Profile(), target)
        self.is_wrong, self._traits, self.turn, self.requests = is_wrong, traits, turn, []

    def traits(self):
        return self._traits

    def inputs(self):
        return {"file": self.variant}

    def answer(self, request):
        self.requests.append(request)
        number = int(re.findall(r"(\d+) plus", json.dumps(request))[-1])
        return self.turn(f"The sum is {number + 1000 + self.is_wrong(number)}.")

    @contextmanager
    def running(self, job, needs):
        with ScriptedServer(self.answer, False) as server, httpx.Client(base_url=server.url, trust_env=False) as http:
            yield Client(http, "scripted")


def as_lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


@pytest.fixture
def sums(tmp_path):
    return str(write_files(tmp_path, {"sums.jsonl": as_lines(SUMS)}) / "sums.jsonl")


@pytest.fixture
def run_gate(store):
    def run(evals, baseline, *variants):
        recipe = Recipe.model_validate({"evals": evals})
        gate, of_baseline, reports = Gate(store, recipe.gate, None, [EvalsStage()], recipe), None, []
        if baseline:
            report, of_baseline = gate.baseline(Trial("BF16", baseline), None)
            reports.append(report)
        return [*reports, *(gate.variant(Trial(each.variant, each), of_baseline) for each in variants)]

    return run


def test_a_large_loss_fails_early_a_small_one_is_inconclusive_and_no_item_is_asked_twice(run_gate, sums):
    baseline = Adder("BF16", lambda number: number < 2)
    # The first look must not take the file's first items, which this variant gets right.
    bad, close = Adder("Q2_K", lambda number: number >= 128), Adder("Q4_K_M", lambda number: 0 < number < 8)
    of_baseline, of_bad = run_gate({"tasks": sums, "limit": 200}, baseline, bad)
    assert [(each.n, each.value, each.verdict) for each in of_baseline.evals] == [(200, 0.99, "pass")]
    ((failed,), (error,)) = of_bad.evals, of_bad.findings
    assert (failed.verdict, failed.stopped_early, failed.n, len(bad.requests)) == ("fail", True, 128, 128)
    assert failed.interval[0] < failed.value - failed.baseline < failed.interval[1] < -0.02
    assert (error.check, error.severity, error.blame) == ("evals", "error", "quantization")

    _, of_close = run_gate({"tasks": sums, "limit": 210, "stop_early": False}, baseline, close)
    ((unclear,), (note,)) = of_close.evals, of_close.findings
    assert (unclear.verdict, unclear.n, unclear.lost, unclear.gained, unclear.flips) == ("inconclusive", 210, 6, 1, 7)
    assert unclear.recovery == pytest.approx(203 / 208) and of_close.passed
    assert f"about {unclear.items_needed:,} items, and the task has 400" in note.message
    flip = of_close.flips[1]
    assert (flip.item, flip.prompt, flip.baseline_answer, flip.answer) == (
        3,
        "What is 2 plus 1000?",
        "The sum is 1002.",
        "The sum is 1003.",
    )
    assert len(baseline.requests) == 210
    assert sorted(map(json.dumps, baseline.requests)) == sorted(map(json.dumps, close.requests))


def test_lm_evals_own_task_loads_from_the_hub_and_a_thinking_models_reasoning_is_not_its_answer(run_gate, data_hub):
    data_hub("openai/gsm8k", "main", train=SUMS[100:], test=SUMS[:10])

    def think(text):
        return Turn(f"<think>Question: is it 7?</think>\n\n{text}\nQuestion: 8")

    thinker = Adder("BF16", lambda number: number == 0, replace(CHAT, chat_template="enable_thinking"), think)
    ((result,),) = (report.evals for report in run_gate({"tasks": "gsm8k", "limit": 4, "thinking": True}, thinker))
    assert (result.value, result.metric, result.num_fewshot) == (0.75, "exact_match,flexible-extract", 5)
    assert (result.dataset, result.dataset_config, result.items_available, result.is_chat) == (
        "openai/gsm8k",
        "main",
        10,
        True,
    )
    request = thinker.requests[0]
    assert [message["role"] for message in request["messages"]] == ["user", "assistant"] * 5 + ["user"]
    assert "stop" not in request and request["max_tokens"] == 1024 + 4096
    assert request["chat_template_kwargs"]["enable_thinking"] is True


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("humaneval", "runs the code that the model generates(.|\n)*evals.allow_code"),
        ("arc_esy", "Did you mean arc_easy"),
    ],
)
def test_a_task_that_runs_code_or_does_not_exist_is_refused_at_set_up(store, task, message):
    with pytest.raises(InputError, match=message):
        EvalsStage().set_up(store, Recipe.model_validate({"evals": task}))


TASK = """
task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: {name}.jsonl}}}}
test_split: test
doc_to_text: "{text}"
doc_to_target: "{{{{answer.split()[-1]}}}}"
filter_list: [{{name: number, filter: [{{function: regex, regex_pattern: '(\\d+)'}}, {{function: take_first}}]}}]
metric_list: [{{metric: exact_match, aggregation: mean, higher_is_better: true}}]
"""


@pytest.mark.long
def test_a_group_in_the_users_yaml_is_one_task_with_items_of_every_member(run_gate, tmp_path):
    files = {f"{name}.yaml": TASK.format(name=name, text="{{question}}").encode() for name in ("low", "high")}
    files |= {"low.jsonl": as_lines(SUMS[:30]), "high.jsonl": as_lines(SUMS[100:110])}
    folder = write_files(tmp_path, files | {"all.yaml": b"group: all sums\ntask: [low, high]"})
    base_model = Adder("BF16", lambda number: number >= 100, replace(CHAT, is_chat=False))
    ((result,),) = (report.evals for report in run_gate({"tasks": str(folder / "all.yaml"), "limit": 8}, base_model))
    assert (result.task, result.n, result.value, result.is_own, result.dataset) == ("all sums", 8, 0.75, True, None)
    assert base_model.requests[0]["prompt"].startswith("What is") and base_model.requests[0]["stop"] == ["\n\n"]


@pytest.mark.long
def test_a_users_template_and_functions_reach_python_only_with_the_opt_in(run_gate, tmp_path):
    text = "{{question.__class__.__name__}} {{question}}"
    files = {"low.yaml": TASK.format(name="low", text=text).encode(), "low.jsonl": as_lines(SUMS[:2])}
    task = (
        write_files(tmp_path, files | {"utils.py": b"def score(doc, replies): return {'exact_match': 0.5}"})
        / "low.yaml"
    )
    with pytest.raises(InputError, match="template that reaches into Python"):
        run_gate(str(task), Adder("BF16"))
    task.write_text(f"{task.read_text()}process_results: !function utils.score")
    assert run_gate({"tasks": str(task), "allow_code": True}, Adder("BF16"))[0].evals[0].value == 0.5


@pytest.mark.long
def test_without_a_baseline_a_score_is_given_but_not_compared_and_bad_replies_are_counted(run_gate, sums):
    def turn(text):
        errors = {"1000": Turn("The prompt exceeds the context.", status=400), "1001": Turn("Cannot parse", status=500)}
        return errors.get(text[-5:-1], Turn(text))

    (report,) = run_gate({"tasks": sums, "limit": 5}, None, Adder("Q4_K_M", turn=turn))
    assert [(each.n, each.baseline, each.value, each.verdict) for each in report.evals] == [
        (4, None, 0.75, "inconclusive")
    ]
    assert re.search("1 were left out.*1 got an error", report.findings[0].message)
    assert "Pass --source" in report.not_run[0].reason


@pytest.mark.long
def test_a_gpu_release_runs_the_quick_preset_unasked_and_that_rejects_nothing(run_gate, data_hub):
    def run():
        servers = (Adder("BF16", target="h100"), Adder("Q2_K", lambda number: True, target="h100"))
        with simulate_gpus(gpu("NVIDIA H100 80GB HBM3", 80)):
            return run_gate({}, *servers)[1]

    without_data = run()
    assert without_data.passed and not without_data.evals and without_data.not_run[0].check == "evals"
    data_hub("openai/gsm8k", "main", train=SUMS[100:], test=SUMS[:20])
    report = run()
    assert [(each.task, each.verdict) for each in report.evals] == [("gsm8k", "fail")]
    assert report.passed and "Only a task that --eval or the recipe names" in report.findings[0].message


@pytest.mark.long
def test_a_reply_that_fails_beside_others_is_asked_again_and_unfinished_reasoning_is_no_answer(run_gate, sums):
    errors = [Turn("Context size has been exceeded.", status=500)]

    def turn(text):
        if "1001" in text:
            return Turn(text, finish_reason="length")
        return errors.pop() if "1002" in text and errors else Turn(text)

    thinker = Adder("BF16", traits=replace(CHAT, chat_template="<think>"), turn=turn)
    (report,) = run_gate({"tasks": sums, "limit": 4}, thinker)
    assert ([(each.n, each.value) for each in report.evals], len(thinker.requests)) == ([(4, 0.75)], 5)


@pytest.mark.long
def test_a_stall_rejects_only_where_tasks_were_asked_for(run_gate, sums, data_hub, monkeypatch):
    data_hub("openai/gsm8k", "main", train=SUMS[100:], test=SUMS[:2])
    monkeypatch.setattr(Client, "reply", lambda *_: Reply(error="No tokens came.", stalled=True))
    with simulate_gpus(gpu("NVIDIA H100 80GB HBM3", 80)):
        (asked,), (unasked,) = (run_gate(evals, Adder("BF16", target="h100")) for evals in (sums, {}))
    assert [(each.check, each.blame) for each in asked.findings] == [("stall", "engine")]
    assert unasked.passed and "stalled" in unasked.not_run[-1].reason


@pytest.mark.long
def test_the_other_tasks_of_the_presets_load_and_are_scored_without_their_data(store, data_hub, tmp_path, monkeypatch):
    """The rows are made up, with the columns of the real data sets."""
    (tmp_path / "nltk" / "tokenizers" / "punkt_tab").mkdir(parents=True)  # or IFEval would download it
    monkeypatch.setenv("NLTK_DATA", str(tmp_path / "nltk"))
    arc = [{"question": "Which?", "choices": {"text": ["wrong", "right"], "label": ["A", "B"]}, "answerKey": "B"}]
    mmlu = [{"question": "Which?", "subject": "anatomy", "choices": ["w", "x", "y", "z"], "answer": 1}]
    ifeval = {"key": 1, "prompt": "Use no commas.", "instruction_id_list": ["punctuation:no_comma"]}
    data_hub("allenai/ai2_arc", "ARC-Easy", train=arc, validation=arc, test=arc)
    data_hub("cais/mmlu", "anatomy", dev=mmlu, test=mmlu)
    data_hub("EleutherAI/lambada_openai", "default", test=[{"text": "To be or not to be"}])
    data_hub("google/IFEval", "default", train=[ifeval | {"kwargs": [{"num_words": None}]}])
    second = [(-2, False), (-1, False), (-3, False), (-4, False)]
    responses = {
        "arc_easy": (second[:2], second[1:3]),
        "mmlu_anatomy": (second, second[::-1]),
        "lambada_openai": ([(-1, True)], [(-1, False)]),
        "ifeval": (["None here"], ["One, here"]),
    }
    settings = Recipe.model_validate({"evals": list(responses)}).evals
    harness, scores = Harness(settings), {}
    tasks = [harness.load(store, task) for task in list_tasks(settings)]
    shutil.rmtree(tmp_path / "huggingface")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for task in tasks:
        with activity("score") as bar:
            pairs = [(task.loaded.items[0], each) for each in responses[task.name]]
            scores[task.name] = [
                each["score"] for each in harness.score(Job(tmp_path, tmp_path / "log", bar), task, pairs)
            ]
    assert scores == {name: [1, 0] for name in responses}
    assert tasks[2].loaded.items[0].pairs == (("To be or not to", " be"),)


def test_on_a_cpu_no_task_runs_unasked(run_gate):
    assert [(report.evals, report.not_run) for report in run_gate({}, Adder("BF16"))] == [((), ())]
