"""`quantship check --endpoint`, on a scripted server that shows what a small model cannot."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from quantship.cli.main import app
from quantship.engine import pace
from quantship.engine.launch import private_address
from tests.support.scripted_models import (
    GARBAGE,
    LOOP,
    but,
    calls_so_far,
    can_read,
    prompt_of,
    reading,
    sound,
    thinking_of,
)
from tests.support.scripted_server import ScriptedServer, Turn


def check(*arguments):
    result = CliRunner().invoke(app, ["check", *map(str, arguments), "--json"])
    return result.exit_code, json.loads(result.stdout)


def check_script(script, *arguments, **options):
    with ScriptedServer(script, **options) as server:
        return check("--endpoint", server.url, *arguments)


def errors(document):
    return {finding["check"]: finding["message"] for finding in document["findings"] if finding["severity"] == "error"}


def asks(words):
    return lambda request: words in prompt_of(request)


def is_session(request):
    return "tools" in request


@pytest.mark.parametrize("streams", [True, False])
def test_a_sound_server_passes_and_its_transcripts_can_be_checked_again(streams):
    status, document = check_script(sound, streams=streams)
    assert (status, document["verdict"], document["blame"]) == (0, "pass", None)
    unrun = {note["check"] for note in document["not_run"]}
    assert {"weights", "fidelity", "rates"} <= unrun
    assert not unrun & {"answers", "known_answers", "long_prompts", "sessions", "tools", "thinking"}
    lines = list(map(json.loads, Path(document["transcripts_path"]).read_text().splitlines()))
    assert {line["thinking"] for line in lines if "messages" in line} == {"disabled", "requested", "forced"}
    status, again = check("--transcripts", document["transcripts_path"])
    assert (status, len(again["transcripts"])) == (0, len(lines))


FAULTS = {
    "garbage in one answer": (but(asks("ocean at night"), Turn(GARBAGE)), "garbage"),
    "garbage only when sampled": (but(lambda request: "temperature" not in request, Turn(GARBAGE)), "garbage"),
    "garbage past 4k tokens": (but(lambda request: len(prompt_of(request)) > 15_000, Turn(GARBAGE)), "garbage"),
    "a flood": (but(asks("tea"), Turn("! " * 500)), "flood"),
    "an empty answer": (but(asks("tea"), Turn("")), "empty"),
    "a leaked marker": (but(asks("tea"), Turn("Boil the water first.<|im_end|>")), "leak"),
    "a runaway turn": (but(asks("tea"), Turn("Boil the water.\n\nUser: And then?\nAssistant: Pour it.")), "runaway"),
    "a loop": (but(asks("tea"), Turn(LOOP)), "loop"),
    "no stop": (but(asks("briefly"), Turn(Path(json.__file__).read_text()[:3000])), "stop"),
    "a failed request": (but(asks("tea"), Turn("The kernel failed.", status=500)), "answer"),
    "a repeated call": (but(can_read, reading(3335, 3374)), "tool_loop"),
    "a drifting call": (but(can_read, lambda request: reading(3335 + 10 * calls_so_far(request), 3550)), "tool_loop"),
    "an unparsable call": (but(can_read, Turn(calls=[("read_file", '{"path": "billing.py", ')])), "tool_call"),
    "reasoning that never closes": (but(thinking_of, Turn(reasoning=LOOP)), "reasoning"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_without_a_baseline_any_broken_answer_or_stuck_session_fails(name):
    script, kind = FAULTS[name]
    status, document = check_script(script)
    assert (status, kind in errors(document)) == (1, True)
    assert document["blame"] == ("engine" if kind == "answer" else "unknown")
    assert check("--transcripts", document["transcripts_path"])[0] == (0 if kind == "stop" else 1)


def test_a_loop_only_where_the_server_forces_thinking_is_blamed_on_its_flags():
    status, document = check_script(but(lambda r: is_session(r) and thinking_of(r) is None, Turn(reasoning=LOOP)))
    assert (status, document["blame"]) == (1, "profile")
    assert "thinking set by the server" in errors(document)["loop"]
    assert "let me check line" in errors(document)["loop"]


def test_long_reasoning_that_closes_is_given_room():
    thought = Path(json.__file__).read_text()[:4000]
    assert check_script(lambda request: Turn(sound(request).content or "Done.", thought), "--depth", "quick")[0] == 0


def test_a_server_that_goes_idle_under_three_sessions_fails_while_its_health_is_green(monkeypatch):
    monkeypatch.setattr(pace, "STALL_FLOOR_SECONDS", 0.5)
    script = but(lambda request: is_session(request) and calls_so_far(request) == 2, Turn(hang=True))
    status, document = check_script(script)
    assert (status, document["blame"]) == (1, "engine")
    assert errors(document)["stall"].startswith("During the sessions")


def test_what_a_server_does_not_offer_is_not_run_and_no_pass_where_it_is_required(tmp_path):
    def modest(request):
        if len(prompt_of(request)) > 15_000:
            return Turn("This model's maximum context length is 4096 tokens.", status=400)
        return Turn("Tools need --enable-auto-tool-choice.", status=400) if is_session(request) else sound(request)

    status, document = check_script(modest)
    assert (status, {"tools", "longest prompts"} <= {note["check"] for note in document["not_run"]}) == (0, True)
    (tmp_path / "recipe.yaml").write_text("gate: {required_checks: [tools, answers]}")
    status, document = check_script(modest, "--recipe", tmp_path / "recipe.yaml")
    assert (status, list(errors(document))) == (1, ["required"])
    assert "the check tools" in errors(document)["required"]


def test_the_soak_depth_finds_a_loop_that_sets_in_late():
    script = but(asks("essay"), Turn(Path(json.__file__).read_text()[:9000] + LOOP))
    assert check_script(script)[0] == 0
    assert "essay" in errors(check_script(script, "--depth", "soak")[1])["loop"]


def test_a_users_probe_is_asked_and_decides(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("probes:\n  - {name: motto, system: Be brief., ask: 'What is our motto?', expect: [festina lente]}")
    status, document = check_script(sound, "--probes", path, "--depth", "quick")
    assert (status, "motto" in errors(document)["known_answer"]) == (1, True)
    assert check_script(but(asks("motto"), Turn("Festina lente!")), "--probes", path, "--depth", "quick")[0] == 0


def test_an_unreachable_endpoint_is_no_verdict():
    status, document = check("--endpoint", private_address().url)
    assert (status, "cannot be reached" in document["errors"][0]["message"]) == (3, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "one thing to check"),
        (["a.gguf", "--transcripts", "a.jsonl"], "one thing to check"),
        (["--transcripts", "a.jsonl", "--source", "org/model"], "--source cannot be used with --transcripts"),
        ([__file__], "GGUF"),
    ],
)
def test_a_bad_request_exits_2(arguments, cause):
    status, document = check(*arguments)
    assert (status, cause in document["errors"][0]["message"]) == (2, True)
