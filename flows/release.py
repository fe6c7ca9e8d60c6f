"""The release flow. Variants go one after another, since each needs the whole machine."""

from prefect import flow

from quantship.corpus.text import Corpus
from quantship.gate.gate import Baseline
from quantship.manifest.outcome import Outcome
from quantship.manifest.release import Release, ReleaseFailedError
from quantship.recipe.load import DEFAULT_RECIPE
from quantship.store.step import StoredFile
from quantship.tasks import gguf, measure, prepare, results
from quantship.tasks.base import Build
from quantship.variant.gguf.artifact import Artifact
from quantship.variant.names import BASELINE


@flow(name="release", persist_result=False)
def release(
    source: str, recipe: str = DEFAULT_RECIPE, quants: list[str] | None = None, calibration: str | None = None
) -> Release:
    """Builds, gates and benchmarks the variants of a checkpoint. The run fails unless all of them pass."""
    request = prepare.plan(source, recipe, quants, calibration)
    with results.recording_a_crash(request):
        build = prepare.set_up(request)
        checkpoint = prepare.download(build)
        bf16 = gguf.convert(build, checkpoint)
        corpus = prepare.corpus(build, checkpoint)

    first, baseline = _baseline(build, bf16, corpus)
    names = build.request.variants.quants
    imatrix = None
    if baseline and names:
        with results.recording_a_crash(request):
            imatrix = gguf.imatrix(build, bf16, corpus)
        others = [_quant(build, name, bf16, imatrix, baseline) for name in names]
    else:
        others = [Outcome(name, not_built_because=f"The {BASELINE} baseline did not pass.") for name in names]

    result = results.record(build, results.assemble(build, checkpoint, corpus, imatrix, [first, *others]))
    if result.exit_status:
        raise ReleaseFailedError(result)
    return result


def _baseline(build: Build, bf16: Artifact, corpus: Corpus) -> tuple[Outcome, Baseline | None]:
    outcome, baseline = Outcome(BASELINE, bf16), None
    with results.sparing_the_others(outcome):
        outcome.artifact = gguf.split(build, bf16)
        outcome.report, baseline = measure.gate_baseline(build, outcome.artifact, corpus)
        if outcome.passed:
            outcome.speed = measure.benchmark(build, outcome.artifact)
    return outcome, baseline


def _quant(build: Build, name: str, bf16: Artifact, imatrix: StoredFile | None, baseline: Baseline) -> Outcome:
    outcome = Outcome(name)
    with results.sparing_the_others(outcome):
        outcome.artifact = gguf.split(build, gguf.quantize(build, bf16, name, imatrix))
        outcome.report = measure.gate(build, outcome.artifact, baseline)
        if outcome.passed:
            outcome.speed = measure.benchmark(build, outcome.artifact)
    return outcome
