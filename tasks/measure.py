"""The gate and the benchmark."""

from prefect import task

from quantship.benchmark import speed
from quantship.corpus.text import Corpus
from quantship.engine.server import Server
from quantship.gate import gate as checks
from quantship.gate.gate import Baseline, Trial
from quantship.gate.report import GateReport
from quantship.tasks.base import OPTIONS, Build


@task(task_run_name="gate {trial.server.label}", **OPTIONS)
def gate_baseline(build: Build, trial: Trial, corpus: Corpus) -> tuple[GateReport, Baseline | None]:
    return checks.gate_baseline(build.store, trial, corpus.evaluation, build.recipe.gate)


@task(task_run_name="gate {trial.server.label}", **OPTIONS)
def gate(build: Build, trial: Trial, baseline: Baseline) -> GateReport:
    return checks.gate_variant(build.store, trial, baseline, build.recipe.gate)


@task(task_run_name="benchmark {server.label}", **OPTIONS)
def benchmark(build: Build, server: Server) -> speed.Speed:
    return speed.benchmark(build.store, server, build.recipe.benchmark)
