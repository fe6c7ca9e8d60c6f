"""vLLM with the flags that quantship chooses: the gate and the benchmark, on the source and on its NVFP4 export."""

from dataclasses import replace

from quantship.core.machine import target_of, this_machine
from quantship.engines.vllm.engine import VLLM
from quantship.pipeline.evaluate import Evaluation, benchmark_run, evaluate_baseline, evaluate_variant
from quantship.pipeline.outcome import Outcome
from quantship.pipeline.plan import Engines
from quantship.recipe.variants import BASELINE
from tests.gpu.pipeline import build_variant, open_model, require_passed
from tests.gpu.runner import SkippedError


def describe(outcome):
    run = outcome.runs[0]
    assert run.report.fidelity or outcome.name == BASELINE, f"{outcome.name} has no KL divergence."
    assert run.speed, " ".join(note.reason for note in run.report.not_run if note.check == "benchmark")
    kld = f", KL divergence {run.report.fidelity.kld:.3g}" if outcome.name != BASELINE else ""
    kernels = f", kernels {' and '.join(run.report.kernels)}" if run.report.kernels else ""
    return f"{outcome.name}: {run.speed.decode_tokens_per_s:,.0f} tokens/s{kld}{kernels}."


def run(options):
    machine = this_machine()
    if not machine.gpus and options.recipe == "default":
        raise SkippedError("vLLM's prebuilt packages need a GPU. Pass a --recipe whose vllm.command is a CPU build.")
    context, target = open_model(options, options.model, "NVFP4"), target_of(machine)
    VLLM.prepare([BASELINE, "NVFP4"], target, context)
    yield f"vLLM {VLLM.version(context)}."
    evaluation = Evaluation(context, Engines(target, (VLLM.name,), (VLLM.name,)), ("NVFP4",))
    baseline, baselines = evaluate_baseline(evaluation, Outcome(BASELINE), [VLLM], benchmark_run)
    yield describe(require_passed(baseline))
    export = build_variant(context, "NVFP4")
    yield describe(require_passed(evaluate_variant(replace(evaluation, baselines=baselines), export, benchmark_run)))
