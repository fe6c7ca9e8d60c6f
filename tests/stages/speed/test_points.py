"""The benchmark's arithmetic, on a fake server with a simulated clock."""

import itertools
import json
import time

import pytest

from quantship.core.errors import InputError
from quantship.core.progress import Activity
from quantship.engines.llama_cpp.server import LlamaServer
from quantship.recipe.gate import BenchmarkSettings
from quantship.serving.client import Round, Streamed
from quantship.serving.reply import PartialReply
from quantship.stages.speed.points import RequestShape, margin_of_error, measure_point, plan_headline, require_context
from quantship.stages.speed.requests import ClientBoundError, InvalidTimingError, TimedRound, Timing

HEADLINE = RequestShape(1, 512, 128)


class Clocked:
    """Prefills 1000 and decodes 50 tokens a second, divided by the next of `slowness`. The first is the warm-up's."""

    dialect = LlamaServer.dialect

    def __init__(self, monkeypatch, slowness=(10, 1), keep_alives=0, text="a", client_load=((0, 0),), **usage):
        self.keep_alives, self.text = keep_alives, text
        self.client_load = itertools.cycle(client_load)
        self.now, self.requests, self.usage = 0, [], usage
        self.slowness = itertools.chain(slowness[:1], itertools.cycle(slowness[1:]))
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)

    def tokenize(self, text):
        return list(range(len(text) // 4))

    def stream_together(self, _route, requests):
        began, streams = self.now, [self.stream(request) for request in requests]
        cpu_share, lag_share = next(self.client_load)
        seconds = self.now - began
        return Round(streams, seconds, cpu_share * seconds, lag_share * seconds)

    def stream(self, request):
        slowness, prompt = next(self.slowness), request.get("prompt", "")
        self.requests.append(request)
        sent_at, draft = self.now, PartialReply()
        for _ in range(self.keep_alives):
            draft.add(json.dumps({"choices": [{"text": ""}]}))
        for number in range(request["max_tokens"]):
            self.now += slowness * (1 / 50 if number else len(prompt) / 1000)
            draft.add(json.dumps({"choices": [{"text": self.text}]}))
        usage = {"prompt_tokens": len(prompt), "completion_tokens": number + 1, **self.usage}
        draft.add(json.dumps({"choices": [{"text": "", "finish_reason": "length"}], "usage": usage}))
        return Streamed(sent_at, draft, draft.reply())


def measure(server, shape=HEADLINE, **settings):
    return measure_point(server, shape, 3, BenchmarkSettings(**settings), Activity(""))


def test_the_warm_up_is_left_out_and_no_two_prompts_begin_alike(monkeypatch):
    server = Clocked(monkeypatch)
    speed = measure(server).as_headline("cpu")
    figures = (speed.prefill_tokens_per_s, speed.decode_tokens_per_s, speed.decode_spread, speed.repeats)
    assert figures == pytest.approx((1000, 50, 0, 3), abs=1e-6)
    assert (speed.time_to_first_token.p50_ms, speed.time_between_tokens.p99_ms) == pytest.approx((512, 20))
    assert len({tuple(request["prompt"][:4]) for request in server.requests}) == 4
    assert all(request["cache_prompt"] is False for request in server.requests)


@pytest.mark.parametrize(
    ("slowness", "settings", "repeats", "is_tight"),
    [
        ((1, 1.0, 1.06), {}, 5, True),
        ((1, 1, 2), {"max_seconds": 999}, 10, False),
        ((1, 1, 2), {"max_seconds": 999, "max_repeats": 4}, 4, False),
        ((1, 1, 2), {"max_seconds": 1}, 3, False),
    ],
)
def test_rounds_repeat_until_the_interval_is_tight_or_a_limit_is_reached(
    monkeypatch, slowness, settings, repeats, is_tight
):
    point = measure(Clocked(monkeypatch, slowness), **settings).point
    assert (point.repeats, point.is_tight) == (repeats, is_tight)


@pytest.mark.parametrize("stream", [{"keep_alives": 1}, {"text": ""}])
def test_an_empty_chunk_is_timed_only_if_it_is_a_token(monkeypatch, stream):
    speed = measure(Clocked(monkeypatch, **stream)).as_headline("cpu")
    assert (speed.prefill_tokens_per_s, speed.decode_tokens_per_s) == pytest.approx((1000, 50))


def test_the_margin_of_error_uses_students_t():
    assert margin_of_error([9, 10, 11]) == pytest.approx(2.484, abs=0.001)
    assert margin_of_error([9, 11] * 15) == pytest.approx(0.3798, abs=0.001)


def test_a_server_that_serializes_streams_gains_no_throughput_from_more(monkeypatch):
    points = [measure(Clocked(monkeypatch), RequestShape(count, 512, 128)).point for count in (1, 4)]
    assert [point.output_tokens_per_s for point in points] == pytest.approx([128 / (0.512 + 127 / 50)] * 2)
    assert [point.streams_at_once for point in points] == [None, 1]


def test_all_streams_are_warmed_up_together(monkeypatch):
    server = Clocked(monkeypatch)
    measure(server, RequestShape(4, 512, 128))
    assert [request["max_tokens"] for request in server.requests] == [8] * 5 + [128] * 12


@pytest.mark.parametrize(("settings", "repeats"), [({}, 11), ({"max_repeats": 5}, 3)])
def test_short_rounds_go_on_for_a_second(monkeypatch, settings, repeats):
    assert measure(Clocked(monkeypatch, (1, 1 / 32)), **settings).point.repeats == repeats


def test_a_point_is_void_if_the_client_keeps_lagging(monkeypatch):
    with pytest.raises(ClientBoundError, match="held up for 610 ms"):
        measure(Clocked(monkeypatch, client_load=[(0.1, 0.2)]))


@pytest.mark.parametrize(
    ("arrivals", "cpu", "queued", "shares_cores", "reason"),
    [
        pytest.param((1, 2, 3, 4), 1, 0, False, None, id="busy, but in time for each token"),
        pytest.param((1, 2, 2, 2), 0.3, 0, False, None, id="speculation sends tokens together"),
        pytest.param((1, 2, 2, 2), 0.95, 0, True, "busy for 95% of the time, and read 50% of the tokens late"),
        pytest.param((1, 2, 2, 2), 0.2, 0.55, False, "waited for a CPU core for 55%", id="without a core"),
        pytest.param((1, 2, 2, 2), 0.4, 0.55, True, None, id="beside an engine on the CPU"),
        pytest.param((1, 1, 1, 1), 0.1, 0, True, "whole answers"),
    ],
)
def test_the_client_is_the_limit_if_it_is_busy_and_falls_behind(arrivals, cpu, queued, shares_cores, reason):
    timed = TimedRound([Timing(0, arrivals, 512, 0, 4)], Round([], 1, cpu, 0, queued))
    found = timed.find_client_limit(shares_cores=shares_cores)
    assert reason in found if reason else found is None


@pytest.mark.parametrize(
    ("arrivals", "shares_cores", "is_limit"),
    [((1, 2, 3, 4), True, False), ((1, 2, 2, 2), True, True), ((1, 2, 3, 4), False, True)],
)
def test_a_pause_on_shared_cores_counts_only_if_tokens_waited(arrivals, shares_cores, is_limit):
    timed = TimedRound([Timing(0, arrivals, 512, 0, 4)], Round([], 1, lag_seconds=0.5))
    assert bool(timed.find_client_limit(shares_cores=shares_cores)) == is_limit


def test_one_round_in_which_the_client_lagged_is_only_left_out(monkeypatch):
    loads = [(0, 0), (0, 0.5), *[(0.8, 0.05)] * 3]
    measured = measure(Clocked(monkeypatch, (1, 2, 1, 1, 1), client_load=loads))
    assert measured.decode == pytest.approx([50] * 3)


def test_tokens_that_were_read_with_the_first_do_not_count_as_decoded_after_it():
    assert Timing(0, (1, 1, 1, 2, 3), 512, 0, 5).decode_tokens_per_s == 1


@pytest.mark.parametrize(
    "usage", [{"completion_tokens": 3}, {"prompt_tokens_details": {"cached_tokens": 1}}, {"prompt_tokens": None}]
)
def test_wrong_or_cached_token_counts_invalidate_the_timing(monkeypatch, usage):
    with pytest.raises(InvalidTimingError):
        measure(Clocked(monkeypatch, **usage))


def test_a_short_context_shortens_the_usual_request_and_refuses_any_other():
    assert plan_headline(BenchmarkSettings(), 1024) == HEADLINE
    assert plan_headline(BenchmarkSettings(), 328) == RequestShape(1, 256, 64)
    require_context(BenchmarkSettings(), 328, is_headline_fixed=True)
    for settings in ({"prompt_tokens": 2000}, {"prompt_lengths": "64, 2000"}):
        with pytest.raises(InputError, match="2,000 tokens in and 128 out exceed the context of 1,024"):
            require_context(BenchmarkSettings(**settings), 1024, is_headline_fixed=True)


@pytest.mark.parametrize(
    ("depth", "is_on_cpu", "sweep", "uses_the_targets_steps"),
    [
        ("standard", False, None, True),
        ("standard", True, None, False),
        ("quick", False, None, False),
        ("quick", True, True, True),
        ("standard", False, False, False),
    ],
)
def test_a_release_sweeps_on_a_gpu_from_the_standard_depth_or_on_request(
    depth, is_on_cpu, sweep, uses_the_targets_steps
):
    settings = BenchmarkSettings(streams=4, sweep=sweep).for_release(depth, is_on_cpu=is_on_cpu)
    assert (settings.streams, settings.prompt_lengths) == ((4,), None if uses_the_targets_steps else ())
