"""The release flow. Variants go one after another, since each needs the whole machine."""

from prefect import flow

from quantship.flows import variants
from quantship.flows.serving import Serving
from quantship.manifest.release import Release, ReleaseFailedError
from quantship.recipe.load import DEFAULT_RECIPE
from quantship.recipe.model import Depth
from quantship.tasks import gguf, prepare, results


@flow(name="release", persist_result=False)
def release(
    source: str,
    recipe: str = DEFAULT_RECIPE,
    quants: list[str] | None = None,
    calibration: str | None = None,
    depth: Depth | None = None,
) -> Release:
    """Builds, gates and benchmarks the variants of a checkpoint. The run fails unless all of them pass."""
    request = prepare.plan(source, recipe, quants, calibration, depth)
    with results.recording_a_crash(request):
        build = prepare.set_up(request)
        checkpoint = prepare.download(build, request.source)
        bf16 = gguf.convert(build, checkpoint) if request.engines.llama_cpp else None
        corpus = prepare.corpus(build, checkpoint)

    serving, selection = Serving(build, checkpoint, corpus), build.request.variants
    first = variants.baseline(serving, bf16)
    imatrix = None
    if bf16 and selection.gguf_types and serving.baselines["llama.cpp"]:
        with results.recording_a_crash(request):
            imatrix = gguf.imatrix(build, bf16, corpus)
    others = [variants.variant(serving, name, first, bf16, imatrix) for name in selection.quants]

    result = results.record(build, results.assemble(build, checkpoint, corpus, imatrix, [first, *others]))
    if result.exit_status:
        raise ReleaseFailedError(result)
    return result
