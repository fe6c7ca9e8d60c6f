"""Reference logits from the source in transformers, layer by layer, for an engine that does not serve the source."""

from quantship.api.fidelity import NOT_FINITE, Reference
from quantship.api.findings import Fidelity, Finding, NotRun
from quantship.api.stages import StageContext
from quantship.core.step import Step
from quantship.source.transformers_run import CannotRunError, run_in_transformers

_SCRIPT = "source/scripts/source_reference.py"


def compute_source_reference(context: StageContext) -> Reference | NotRun:
    """Run the source on the trial's `source_text`. If that is not stored yet, the trial's server is stopped."""
    origin, text, server = context.origin, context.trial.source_text, context.trial.server
    assert origin and text
    if not context.settings.transformers:
        return _report_not_run(context, "gate.transformers is off in the recipe.")
    sizes = {"chunk_tokens": text.chunk_tokens, "most_chunks": text.chunks, "first_scored": text.first_scored}
    request = {"text": {"path": str(text.file.path), **sizes}}
    step = Step("source", origin.checkpoint.name, "reference", {"evaluation text": text.inputs, "method": 1})
    try:
        output, result = run_in_transformers(
            context.store,
            origin.toolchain(),
            origin.checkpoint,
            origin.allow_code,
            step,
            _SCRIPT,
            request,
            make_room=server.stop,
        )
    except CannotRunError as error:
        return _report_not_run(context, str(error))
    if not result["is_finite"]:
        return _report_not_run(context, f"In transformers, {NOT_FINITE}.")
    fidelity = Fidelity.of_the_reference(result["positions"], result["perplexity"])
    return Reference(text, output.files["reference.npz"], fidelity)


def describe_source_reference(title: str) -> Finding:
    message = f"{title} did not serve the source model, so the reference is the source in transformers, in float32."
    return Finding(check="reference", severity="info", message=message)


def _report_not_run(context: StageContext, cause: str) -> NotRun:
    title = context.trial.server.title
    return NotRun(check=f"fidelity in {title}", reason=f"{title} did not serve the source model. {cause}")
