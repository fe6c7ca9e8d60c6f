"""Where a release shows the figures of its GPUs, and why a void speed is missing."""

import html
from dataclasses import replace
from types import SimpleNamespace

import pytest

from quantship.api.speed import Gap, GpuUse, Latency
from quantship.cli.summary import print_summary
from quantship.pipeline.evaluate import benchmark_run
from quantship.recipe.model import Recipe
from quantship.recipe.profile import Profile
from quantship.release.assemble import assemble
from quantship.release.card import plots
from quantship.release.mlflow import runs as mlflow_runs
from quantship.stages.speed.requests import TimedRound
from tests.support.fake_engine import FakeServer

pytestmark = pytest.mark.slow


@pytest.fixture
def release_with(release_factory, monkeypatch, capsys):
    """Release a variant whose run `change` has replaced, and return what each output says."""
    monkeypatch.setattr(plots, "_render_png", lambda *_: b"")

    def release(change):
        store, evidence, (baseline, quant) = release_factory.measure("Q4_K_M")
        made = assemble(store, evidence, [baseline, replace(quant, runs=(change(store, quant.runs[0]),))])
        print_summary(made, stderr=False)
        first, entry = made.manifest.variants
        card, report = (html.unescape((made.folder / name).read_text()) for name in ("README.md", "report.html"))
        return SimpleNamespace(
            entry=entry,
            card=card,
            report=report,
            summary=" ".join(capsys.readouterr().out.split()),
            metrics={(name, step): value for name, value, step in mlflow_runs._list_metrics(first, entry, None)},
            tag=mlflow_runs._describe_speed(entry),
        )

    return release


@pytest.fixture
def time_in_vain(monkeypatch):
    """Return a function that times a released variant's run again, with a client that is always the limit."""
    monkeypatch.setattr(TimedRound, "find_client_limit", lambda *_, **__: "it was busy")

    def time_again(store, run, **limits):
        recipe = Recipe(benchmark={"prompt_tokens": 64, "output_tokens": 8, **limits})
        evaluation = SimpleNamespace(context=SimpleNamespace(store=store, recipe=recipe), released=(run.variant,))
        server = FakeServer(SimpleNamespace(name="m"), Profile())
        trial = SimpleNamespace(server=server, plain=None, is_plain_of_another=False)
        return benchmark_run(evaluation, replace(run, speed=None), trial)

    return time_again


@pytest.mark.parametrize("limit", ["min_decode_tokens_per_s", "min_prefill_tokens_per_s"])
def test_a_void_headline_does_not_pass_a_minimum_speed(release_factory, time_in_vain, limit):
    store, _, (_, quant) = release_factory.measure("Q4_K_M")
    run = time_in_vain(store, quant.runs[0], **{limit: 1})
    assert (run.passed, run.speed, "client was the limit" in run.error.cause) == (False, None, True)


def test_a_void_headline_rejects_nothing_and_is_explained_everywhere(release_with, time_in_vain):
    shown = release_with(lambda store, run: time_in_vain(store, run, max_slowdown=0.1))
    assert (shown.entry.verdict, shown.entry.speed) == ("pass", None)
    assert sorted(note.check for note in shown.entry.not_run) == ["benchmark", "long_answers", "speed"]
    assert not [name for name, _ in shown.metrics if name.startswith(("speed/", "latency/"))]
    for text in (shown.card, shown.report, shown.summary, shown.tag):
        assert "client was the limit, not the server: it was busy" in text


def test_the_figures_of_the_gpus_are_shown(release_with):
    gpus = GpuUse(count=2, offloaded_share=1, peak_memory_bytes=None)

    def add_figures(_, run):
        point = run.speed.sweep[-1].model_copy(
            update={"gpus": gpus, "output_tokens_per_s_per_gpu": 100, "bandwidth_share": 0.41, "streams_at_once": 3}
        )
        figures = {"gpus": gpus, "decode_tokens_per_s_per_gpu": 33.5, "bandwidth_share": 0.62, "sweep": (point,)}
        figures["time_to_first_token"] = Latency(p50_ms=9, p99_ms=12)
        gap = Gap(point="64 streams of 512 tokens", reason="The client was the limit.")
        return replace(run, speed=run.speed.model_copy(update={**figures, "not_measured": (gap,)}))

    shown = release_with(add_figures)
    for text in ("33.5 tokens/s per GPU, 62% of the memory-bandwidth limit", ">41%<", ">4 (3)<", "with 64 streams"):
        assert text in shown.report
    assert " on 2 GPUs" in shown.card and "except 64 streams" in shown.tag
    assert shown.metrics["speed/bandwidth_share", 0] == 0.62
    assert shown.metrics["speed/by_streams/output_tokens_per_s_per_gpu", 4] == 100
    assert ("speed/decode_ratio_to_baseline", 0) not in shown.metrics  # the baseline ran on other GPUs
