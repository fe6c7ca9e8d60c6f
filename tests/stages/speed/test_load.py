"""Load from other programs: how it is detected, and what becomes of a speed that it disturbed."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pynvml
import pytest
from typer.testing import CliRunner

from quantship.api.speed import OtherLoad
from quantship.cli.main import app
from quantship.engines.endpoint import open_endpoint
from quantship.recipe.gate import BenchmarkSettings
from quantship.serving.server import Server
from quantship.stages.speed import other_load, points, requests
from quantship.stages.speed.benchmark import Benchmark
from quantship.stages.speed.other_load import CpuCounters, LoadMonitor
from tests.support.gpus import gpu, simulate_gpus
from tests.support.scripted_server import ScriptedServer, Turn

BUSY = OtherLoad(cpu_cores=1.5)


@pytest.mark.parametrize(
    ("machine", "server", "on_its_cpus", "in_its_container", "expected"),
    [
        pytest.param((2, 2, None), 1.9, 0.05, 0, None, id="idle"),
        pytest.param((2, 2, None), 1.0, 1.0, 0, 1.0, id="one of two cores taken"),
        pytest.param((64, 64, None), 62.5, 1.0, 0, 1.0, id="one of 64 spinning threads displaced"),
        pytest.param((16, 8, None), 8.0, 0.6, 0, None, id="a desktop on spare hyperthreads"),
        pytest.param((16, 8, None), 8.0, 6.0, 0, 6.0, id="a compile on the hyperthreads"),
        pytest.param((64, 32, None), 1.5, 20.0, 0, None, id="a GPU's server with cores to spare"),
        pytest.param((64, 32, 4), 3.9, 20.0, 0, None, id="other containers on a large host"),
        pytest.param((64, 32, 4), 2.0, 2.0, 2.0, 2.0, id="the container's quota shared"),
        pytest.param((1, 2, 2), 0.95, 0, 1.0, None, id="another lane pinned to the other core"),
        pytest.param((2, 2, None), 0.0, 2.0, 0, None, id="a proxy hides the server"),
    ],
)
def test_only_cpu_time_that_the_server_needs_counts(
    monkeypatch, machine, server, on_its_cpus, in_its_container, expected
):
    cpus, physical_cores, quota = machine
    totals = (1, server, 0, server + on_its_cpus, server + in_its_container)
    readings = iter([CpuCounters(0, 0, 0, 0, 0), CpuCounters(*(10 * total for total in totals))])
    monkeypatch.setattr(other_load, "read_counters", lambda *_: next(readings))
    monkeypatch.setattr(other_load, "usable_cpus", lambda _: set(range(cpus)))
    monkeypatch.setattr(other_load, "cpu_quota", lambda: quota)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: physical_cores)
    assert LoadMonitor([], (), 0.25).watch(lambda: "speed") == ("speed", expected and OtherLoad(cpu_cores=expected))


@contextmanager
def spinning(cpu, *arguments):
    code = f"import os; os.sched_setaffinity(0, [{cpu}]); print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            yield child
        finally:
            child.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
def test_a_real_program_on_the_servers_core_is_detected():
    cpu = min(os.sched_getaffinity(0))
    with spinning(cpu, "quantship-1234") as server, spinning(cpu), spinning(cpu):
        # Found by the model's name alone, as a server in a container is.
        processes = Server.find_processes(SimpleNamespace(pid=None), "quantship-1234")
        assert ([each.pid for each in processes], other_load.usable_cpus(processes)) == ([server.pid], {cpu})
        _, found = LoadMonitor(processes, (), 0.25).watch(lambda: time.sleep(0.7))
    assert found.cpu_cores > 0.4


@pytest.mark.parametrize(
    ("percent", "expected"),
    [([0] * 99, None), ([0] * 5 + [100] * 8 + [0] * 99, None), ([0] * 5 + [60] * 99, OtherLoad(gpu_share=0.6))],
    ids=["idle", "our own work fades", "another job started"],
)
def test_a_gpu_that_works_while_the_server_is_idle_is_busy(monkeypatch, percent, expected):
    ours, other, readings = gpu("H100", 80), gpu("H100", 80), iter(percent)
    monkeypatch.setattr(other_load, "_GPU_SAMPLE_SECONDS", 0)
    monkeypatch.setattr(
        pynvml,
        "nvmlDeviceGetUtilizationRates",
        lambda card: SimpleNamespace(gpu=next(readings) if card is ours else 100),
    )
    with simulate_gpus(other, ours):
        assert LoadMonitor([], (1,), 0.25).watch(lambda: None)[1] == expected


@pytest.fixture
def machine(monkeypatch):
    """A server whose measurements meet the loads in `loads`, one each, and then none."""
    state = SimpleNamespace(loads=[], calms_down=True, measured=0, samples=[])

    def watch(_, measure):
        state.measured += 1
        return measure(), state.loads.pop(0) if state.loads else None

    monkeypatch.setattr(requests, "_BURST_SHARE", 0)
    monkeypatch.setattr(LoadMonitor, "watch", watch)
    monkeypatch.setattr(LoadMonitor, "wait_until_quiet", lambda _, n: state.samples.append(n) or state.calms_down)
    with ScriptedServer(lambda _: Turn("word " * 99), word_s=0.002) as server:
        state.url = server.url
        yield state


def speed_on(store, server, **settings):
    settings = {"prompt_tokens": 64, "output_tokens": 8, "repeats": 2, "max_repeats": 2, "streams": (), **settings}
    benchmark = Benchmark(store, server, BenchmarkSettings(prompt_lengths=(), **settings))
    benchmark.run()
    return benchmark.speed


@pytest.mark.parametrize(("loads", "measured", "mark"), [([], 1, None), ([BUSY], 2, None), ([BUSY] * 9, 3, BUSY)])
def test_a_disturbed_point_is_measured_again_twice_at_most(store, machine, loads, measured, mark):
    machine.loads = list(loads)
    assert (speed_on(store, open_endpoint(machine.url)).other_load, machine.measured) == (mark, measured)


def test_a_machine_that_stays_busy_costs_one_wait_and_no_repeat(store, machine):
    machine.loads, machine.calms_down = [BUSY] * 9, False
    speed = speed_on(store, open_endpoint(machine.url), streams="2, 3")
    assert [point.other_load for point in speed.sweep] == [BUSY] * 3
    assert (machine.measured, machine.samples) == (3, [6, 1, 1])


def test_a_marked_speed_is_not_reused_and_a_sound_one_is(store, machine):
    machine.loads, machine.calms_down, server = [BUSY], False, open_endpoint(machine.url)
    marked, sound, reused = (speed_on(store, server) for _ in range(3))
    assert (marked.other_load, sound.other_load, reused, machine.measured) == (BUSY, None, sound, 2)


NEVER_TIGHT = {"precision": 1e-9, "max_seconds": 600}


@pytest.mark.parametrize(
    ("first", "second", "is_reused"),
    [
        pytest.param(NEVER_TIGHT | {"max_repeats": 4}, NEVER_TIGHT, True, id="more rounds than asked for"),
        pytest.param(NEVER_TIGHT, {"precision": 0.5}, True, id="a stricter precision"),
        pytest.param({"precision": 1}, {"precision": 1, "max_repeats": 9}, True, id="tight before its limit"),
        pytest.param(NEVER_TIGHT, NEVER_TIGHT | {"max_repeats": 4}, False, id="stopped sooner than asked for"),
        pytest.param({"precision": 1}, {"precision": 0.5}, False, id="a looser precision"),
        pytest.param({"precision": 1}, {"precision": 1, "repeats": 3}, False, id="too few rounds"),
        pytest.param({"precision": 1}, {"precision": 1, "output_tokens": 9}, False, id="another request"),
    ],
)
def test_a_stored_speed_is_reused_if_it_is_as_good_as_asked_for(store, machine, monkeypatch, first, second, is_reused):
    monkeypatch.setattr(points, "margin_of_error", lambda rates: 0.01 * min(rates))
    server = open_endpoint(machine.url)
    before, after = speed_on(store, server, **first), speed_on(store, server, **second)
    assert (before == after, machine.measured) == (is_reused, 1 if is_reused else 2)


def test_bench_marks_the_speed_and_rejects_nothing(machine, tmp_path):
    machine.loads, machine.calms_down = [BUSY], False
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        "benchmark: {prompt_tokens: 64, output_tokens: 8, max_repeats: 2, min_decode_tokens_per_s: 1.0e+12}"
    )
    result = CliRunner().invoke(
        app, ["bench", "--endpoint", machine.url, "--recipe", str(recipe), "--no-sweep", "--json"]
    )
    document = json.loads(result.stdout)
    assert (result.exit_code, document["other_load"]["cpu_cores"]) == (0, 1.5)
    assert [note["check"] for note in document["not_run"]] == ["speed"]
    assert "§ and prefill" in result.stderr and "unreliable: other programs used 1.5 CPU cores" in result.stderr
