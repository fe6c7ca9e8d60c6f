"""`quantship bench --endpoint`, on servers that lack features or fail during the run."""

import json
from itertools import chain, repeat

import pytest
from typer.testing import CliRunner

from quantship.cli.main import app
from quantship.core.errors import ServiceError
from quantship.engines import endpoint
from quantship.engines.endpoint import open_endpoint
from quantship.recipe.gate import BenchmarkSettings
from quantship.serving import stalls
from quantship.stages.speed import requests
from quantship.stages.speed.benchmark import Benchmark
from tests.support.scripted_server import ScriptedServer, Turn, event

WORDS = Turn("word " * 99)
SMALL = ("--prompt-tokens", 64, "--output-tokens", 8)


@pytest.fixture(autouse=True)
def _any_pace_is_plausible(monkeypatch):
    monkeypatch.setattr(requests, "_BURST_SHARE", 0)


@pytest.fixture
def bench(tmp_path):
    def run(server, *arguments, **settings):
        recipe = tmp_path / "recipe.yaml"
        recipe.write_text(json.dumps({"benchmark": {"repeats": 2, "max_repeats": 2, **settings}}))
        words = ["bench", "--endpoint", server.url, "--recipe", recipe, "--json", *SMALL, *arguments]
        result = CliRunner().invoke(app, list(map(str, words)))
        return result.exit_code, json.loads(result.stdout), result.stderr

    return run


def words_in(body):
    return len(json.dumps(body.get("prompt") or body["messages"]).split())


def test_a_chat_server_without_a_tokenizer_is_sized_by_its_own_counts(bench):
    def strict(body):
        return Turn("Unknown field: ignore_eos", status=400) if "ignore_eos" in body else WORDS

    with ScriptedServer(strict, word_s=0.002, routes=("/v1/chat/completions",)) as server:
        status, speed, said = bench(server, "--streams", "3", "--prompt-lengths", "200")
    assert (status, speed["target"], speed["output_tokens"], speed["gpus"]) == (0, "unknown", 8, None), said
    assert [point["streams"] for point in speed["sweep"]] == [1, 3]
    assert [point["prompt_tokens"] for point in speed["by_prompt_length"]] == pytest.approx([64, 200], rel=0.15)
    prompts = [json.dumps(body["messages"]) for body in server.requests if body.get("stream")]
    assert len(set(prompts)) == len(prompts)


@pytest.mark.parametrize(
    ("options", "turn", "reason"),
    [
        ({"usage": False}, WORDS, "does not count its tokens"),
        ({}, Turn("Yes."), "did not stream its answer, or ended it at once"),
        ({}, Turn(raw=[event({"choices": [{"text": "a"}]})]), "broke off its answer"),
        ({}, Turn("a b c d", finish_reason="abort"), "abnormally"),
        ({}, Turn(raw=[b"data: {oops\n\n"]), "malformed"),
        ({}, Turn("Too many requests", status=429), "HTTP 429"),
    ],
)
def test_an_untrustworthy_single_stream_result_is_an_error(bench, options, turn, reason):
    with ScriptedServer(lambda body: turn if body.get("stream") else WORDS, **options) as server:
        status, speed, said = bench(server, "--no-sweep")
    assert (status, speed["decode_tokens_per_s"]) == (3, None)
    assert "The benchmark is invalid" in said and reason in said


KEEP_ALIVES = {
    "comment": b": ping\n\n",
    "blank line": b"\n",
    "space": b" ",
    "named event": b'event: ping\ndata: {"type": "ping"}\n\n',
    "empty delta": event({"choices": [{"delta": {"role": "assistant", "content": ""}}]}),
    "empty text": event({"choices": [{"text": ""}]}),
    "empty call": event({"choices": [{"delta": {"tool_calls": [{"index": 0, "function": {"arguments": ""}}]}}]}),
}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(stalls, "STALL_FLOOR_SECONDS", 0.1)
    monkeypatch.setattr(endpoint, "FIRST_ANSWER_SECONDS", 0.2)


@pytest.mark.parametrize("kind", KEEP_ALIVES)
def test_a_stream_of_keep_alives_is_a_stall(bench, impatient, kind):
    def script(body):
        return Turn(raw=repeat(KEEP_ALIVES[kind])) if body.get("stream") else WORDS

    with ScriptedServer(script, word_s=0.01) as server:
        status, _, said = bench(server, "--no-sweep")
    assert (status, "sent no token for" in said) == (3, True), said
    assert sum(bool(body.get("stream")) for body in server.requests) <= 1


def test_a_stall_in_mid_answer_keeps_the_finished_points_and_ends_the_sweep(bench, monkeypatch):
    monkeypatch.setattr(stalls.Pace, "patience_s", lambda *_: 2)

    def script(body):
        if words_in(body) < 80:
            return WORDS
        return Turn(raw=chain([event({"choices": [{"text": "a"}]})], repeat(b": ping\n\n")))

    with ScriptedServer(script, word_s=0.002) as server:
        status, speed, _ = bench(server, "--prompt-lengths", "400", "--streams", "2")
    assert (status, speed["decode_tokens_per_s"] > 0) == (3, True)
    assert ["stalled" in gap["reason"] for gap in speed["not_measured"]] == [True, True]


def test_white_space_before_a_whole_body_does_not_extend_the_timeout(bench, impatient, monkeypatch):
    monkeypatch.setattr(endpoint, "_LOOKUP_SECONDS", 0.5)
    routes = ("/v1/chat/completions", "/tokenize")
    with ScriptedServer(lambda _: Turn(raw=repeat(b" ")), routes=routes, word_s=0.01) as server:
        status, _, said = bench(server, "--no-sweep")
    assert (status, "no answer in time" in said) == (3, True), said


def test_a_buffered_answer_is_detected():
    assert not requests.Timing(0, (1, 2), 512, 0, 128).is_burst
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(requests, "_BURST_SHARE", 0.03)
        assert requests.Timing(0, (2, 2.01), 512, 0, 128).is_burst
        assert not requests.Timing(0, (60, 60.5), 8192, 0, 8).is_burst


def test_failed_requests_invalidate_only_their_own_point(bench):
    def short_prompts_only(body):
        return Turn("Out of memory", status=500) if 120 < words_in(body) < 400 else WORDS

    with ScriptedServer(short_prompts_only, word_s=0.002) as server:
        status, speed, said = bench(server, "--prompt-lengths", "200", "--streams", "2")
    assert (status, speed["by_prompt_length"], len(speed["sweep"])) == (3, [], 2)
    assert [gap["point"] for gap in speed["not_measured"]] == ["1 stream of 200 tokens"]
    assert "Out of memory" in said and speed["decode_tokens_per_s"] > 0


def test_a_point_in_which_the_client_was_the_limit_is_void(bench, monkeypatch):
    monkeypatch.setattr(
        requests.TimedRound, "find_client_limit", lambda timed, **_: "it was busy" if len(timed.timings) > 2 else None
    )
    with ScriptedServer(lambda _: WORDS, word_s=0.005) as server:
        status, speed, said = bench(server, "--prompt-lengths", "64", "--streams", "2,3")
    assert (status, [point["streams"] for point in speed["sweep"]]) == (3, [1, 2])
    assert "client was the limit" in speed["not_measured"][0]["reason"] and "3 streams" in said
    assert not {"bandwidth_share", "decode_tokens_per_s_per_gpu"} & speed.keys()


def test_a_server_that_dies_in_mid_sweep_loses_no_finished_point(store):
    def dies_of_long_prompts(body):
        if words_in(body) > 300:
            server.__exit__()
            raise ConnectionError
        return WORDS

    settings = BenchmarkSettings(prompt_tokens=64, output_tokens=8, max_repeats=2, prompt_lengths=[16, 999], streams=2)
    with ScriptedServer(dies_of_long_prompts, word_s=0.002) as server:
        benchmark = Benchmark(store, open_endpoint(server.url), settings)
        with pytest.raises(ServiceError, match="cannot be reached"):
            benchmark.run()
    assert len(benchmark.speed.by_prompt_length) == 2
    assert [gap.point for gap in benchmark.speed.not_measured] == ["1 stream of 999 tokens", "2 streams of 64 tokens"]


def test_a_minimum_speed_rejects(bench):
    with ScriptedServer(lambda _: WORDS, word_s=0.002) as server:
        status, speed, _ = bench(server, "--no-sweep", min_decode_tokens_per_s=1e12)
    assert (status, speed["verdict"], [finding["check"] for finding in speed["findings"]]) == (1, "fail", ["speed"])


def test_a_prompt_beyond_the_context_is_refused_before_any_timing(bench):
    pages = {"/v1/models": {"data": [{"id": "m", "max_model_len": 256}]}}
    with ScriptedServer(lambda _: WORDS, word_s=0.002, pages=pages) as server:
        status, _, said = bench(server, "--prompt-lengths", "4096")
        assert (status, [body for body in server.requests if body.get("stream")]) == (2, [])
        assert "exceed the context of 256" in said
        status, speed, _ = bench(server, "--streams", "1")
    assert (status, [(gap["point"], gap["is_void"]) for gap in speed["not_measured"]]) == (
        0,
        [("1 stream of 1024 tokens", False)],
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "exactly one model"),
        ("a.gguf --target gb200", "Cannot benchmark on gb200"),
        ("a.gguf --target h1000", "Did you mean h100"),
        ("a.gguf --streams 0", "--streams"),
        ("a.gguf", "Cannot read"),
        ("--endpoint http://127.0.0.1:1 --draft a.gguf", "cannot be used with --endpoint"),
    ],
)
def test_an_impossible_request_is_bad_input(arguments, message):
    result = CliRunner().invoke(app, ["bench", *arguments.split()])
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
