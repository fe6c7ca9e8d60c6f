import pytest

from quantship.benchmark import speed
from quantship.benchmark.speed import VoidTimingError, fit_to_context, measure_speed
from quantship.progress import Activity
from quantship.recipe.model import BenchmarkSettings


class ScriptedServer:
    """Prefills 1000 and decodes 50 tokens a second of its own clock, and ten times slower while cold."""

    def __init__(self, monkeypatch, **usage):
        self.now, self.prompts, self.usage = 0, [], usage
        monkeypatch.setattr(speed.time, "perf_counter", lambda: self.now)

    def tokenize(self, text):
        return list(range(len(text) // 4))

    def together(self, jobs, workers):
        assert workers == len(jobs)
        return [job() for job in jobs]

    def stream(self, _route, request):
        slowness = 1 if self.prompts else 10
        self.prompts.append(request["prompt"])
        for number in range(request["max_tokens"]):
            self.now += slowness * (1 / 50 if number else len(request["prompt"]) / 1000)
            yield {}
        yield {"usage": {"prompt_tokens": len(request["prompt"]), "completion_tokens": number + 1, **self.usage}}


def test_the_warm_up_is_left_out_and_no_prompt_is_repeated(monkeypatch):
    server = ScriptedServer(monkeypatch)
    result = measure_speed(server, BenchmarkSettings(), "cpu", Activity(""))
    figures = (result.prefill_tokens_per_s, result.decode_tokens_per_s, result.decode_spread)
    assert figures == pytest.approx((1000, 50, 0), abs=1e-6)
    assert len({prompt[0] for prompt in server.prompts}) == 4


def test_a_server_that_takes_its_streams_in_turn_gains_nothing_from_more(monkeypatch):
    server = ScriptedServer(monkeypatch)
    sweep = measure_speed(server, BenchmarkSettings(streams=[4, 1]), "cpu", Activity("")).sweep
    assert [point.streams for point in sweep] == [1, 4]
    assert [point.output_tokens_per_s for point in sweep] == pytest.approx([128 / (0.512 + 127 / 50)] * 2)
    assert len({prompt[0] for prompt in server.prompts}) == 9


@pytest.mark.parametrize("usage", [{"completion_tokens": 3}, {"prompt_tokens_details": {"cached_tokens": 500}}])
def test_work_that_was_not_done_voids_the_figure(monkeypatch, usage):
    with pytest.raises(VoidTimingError):
        measure_speed(ScriptedServer(monkeypatch, **usage), BenchmarkSettings(), "cpu", Activity(""))


def test_a_short_context_shortens_the_request():
    assert fit_to_context(BenchmarkSettings(), 1024) == BenchmarkSettings()
    assert fit_to_context(BenchmarkSettings(), 328) == BenchmarkSettings(prompt_tokens=256, output_tokens=64)
