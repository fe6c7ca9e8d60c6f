"""The release flow. Variants go one after another, since each needs the whole machine."""

from contextlib import nullcontext

from prefect import flow

from quantship.flows import standing, variants
from quantship.flows.serving import Serving
from quantship.manifest.outcome import Outcome
from quantship.manifest.release import Release, ReleaseFailedError
from quantship.recipe.gate import Depth
from quantship.recipe.load import DEFAULT_RECIPE
from quantship.tasks import gguf, prepare, results
from quantship.variant.names import BASELINE


@flow(name="release", persist_result=False)
def release(
    source: str,
    recipe: str = DEFAULT_RECIPE,
    quants: list[str] | None = None,
    calibration: str | None = None,
    depth: Depth | None = None,
    publish: str | None = None,
) -> Release:
    """Builds, gates and benchmarks the variants of a checkpoint. The run fails unless all of them pass.

    `publish` is the user or the organisation on the Hub to publish to. The token comes from the environment.
    """
    request = prepare.plan(source, recipe, quants, calibration, depth)
    if publish is not None:
        prepare.check_access(request, publish)
    first, bf16, imatrix = Outcome(BASELINE), None, variants.Imatrix()
    with results.recording_a_crash(request):
        build = prepare.set_up(request)
        checkpoint = prepare.download(build, request.source)
        if request.engines.llama_cpp:
            # With a baseline in vLLM, the checkpoints can do without this one.
            with results.sparing_the_others(first) if request.engines.vllm_baseline else nullcontext():
                first.artifact = bf16 = gguf.convert(build, checkpoint)
        corpus = prepare.corpus(build, checkpoint)

    serving, selection = Serving(build, checkpoint, corpus), build.request.variants
    reference = variants.baseline(serving, first)
    if reference and selection.gguf_types and serving.baselines["llama.cpp"]:
        with results.sparing_the_others(imatrix):
            imatrix.file = gguf.imatrix(build, reference, corpus)
    others = [variants.variant(serving, name, first, bf16, imatrix) for name in selection.quants]
    standing.judge(serving, others)

    result = results.assemble(build, checkpoint, corpus, imatrix.file, [first, *others])
    result = results.record(build, results.publish(build, result, publish) if publish else result)
    if result.exit_status:
        raise ReleaseFailedError(result)
    return result
