"""The gate and the benchmark."""

from prefect import task

from quantship.benchmark import speed
from quantship.corpus.text import Corpus
from quantship.gate import gate as checks
from quantship.gate.gate import Baseline
from quantship.gate.report import GateReport
from quantship.tasks.base import OPTIONS, Build
from quantship.variant.gguf.artifact import Artifact


@task(task_run_name="gate {artifact.variant}", **OPTIONS)
def gate_baseline(build: Build, artifact: Artifact, corpus: Corpus) -> tuple[GateReport, Baseline | None]:
    return checks.gate_baseline(build.store, build.llama, artifact, corpus.evaluation)


@task(task_run_name="gate {artifact.variant}", **OPTIONS)
def gate(build: Build, artifact: Artifact, baseline: Baseline) -> GateReport:
    return checks.gate_variant(build.store, build.llama, artifact, baseline, build.recipe.gate)


@task(task_run_name="benchmark {artifact.variant}", **OPTIONS)
def benchmark(build: Build, artifact: Artifact) -> speed.Speed:
    return speed.benchmark(build.store, build.llama, artifact, build.recipe.benchmark)
