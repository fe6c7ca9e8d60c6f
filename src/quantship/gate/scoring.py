"""Measures a served file's fidelity in its engine's own way, and holds it against the limits."""

from dataclasses import dataclass

from quantship.corpus.text import Text
from quantship.engine.endpoint import Endpoint
from quantship.engine.llama_server import LlamaServer
from quantship.engine.server import Server
from quantship.errors import BadArtifactError
from quantship.gate import fidelity as logits
from quantship.gate import prompt_logprobs
from quantship.gate.fidelity import Reference as Reference
from quantship.gate.limits import judge_fidelity, limits_for
from quantship.gate.report import Fidelity, Finding, Notes, NotRun
from quantship.gate.trial import Baseline, Trial
from quantship.recipe.gate import GateSettings, Limits
from quantship.store.store import Store
from quantship.variant.gguf.artifact import Contents, read_contents
from quantship.variant.gguf.quantize import quantize_ends

_NO_SOURCE = NotRun(check="fidelity", reason="There is no source whose logits to compare.")
_NO_LOGITS = NotRun(check="fidelity", reason="An endpoint's logits are not scored. Check the file that it serves.")
_NO_BASELINE = NotRun(
    check="fidelity in vLLM", reason="vLLM did not serve the source. The answers were held against llama.cpp's."
)
_PROFILE_NOT_SCORED = NotRun(check="profile fidelity", reason="The file was scored without the profile's flags.")


@dataclass(frozen=True)
class Score:
    notes: Notes
    fidelity: Fidelity | None = None
    limits: Limits | None = None


def compute_reference(store: Store, server: Server, text: Text) -> Reference:
    if not isinstance(server, LlamaServer):
        return prompt_logprobs.compute_reference(store, server, text)
    server.stop()
    return logits.compute_reference(store, server.llama, server.artifact, text)


def score(store: Store, trial: Trial, baseline: Baseline | None, settings: GateSettings) -> Score:
    server, variant = trial.server, trial.variant
    if isinstance(server, Endpoint):
        return Score([_NO_LOGITS])
    if not baseline or not baseline.reference:
        return Score([_NO_BASELINE if baseline else _NO_SOURCE])
    if not isinstance(server, LlamaServer):
        fidelity = prompt_logprobs.measure_fidelity(store, server, baseline.reference)
        limits = limits_for(variant, trial.limit_bits or 16, settings)
        return Score(list(judge_fidelity(fidelity, limits)), fidelity, limits)
    server.stop()
    fidelity = logits.measure_fidelity(store, server.llama, server.artifact, baseline.reference)
    notes: Notes = [_PROFILE_NOT_SCORED] if server.profile.inputs() else []
    contents = read_contents(server.artifact)
    bits = trial.limit_bits or contents.layer_bits_per_weight
    limits = limits_for(variant, bits, settings)
    # The control costs a file and a measurement, so it is made only where it could change the verdict.
    is_in_doubt = any(judge_fidelity(fidelity, limits)) and not any(
        judge_fidelity(fidelity, limits_for(variant, 0, settings))
    )
    if is_in_doubt and not trial.limit_bits and (control := measure_control(store, contents, baseline)):
        limits = limits_for(variant, bits, settings, control)
        if not any(judge_fidelity(fidelity, limits)):
            message = (
                f"Its embedding and output tensor ({contents.output_type}) alone cause a KL divergence of "
                f"{control.kld:.3f}, which the limits allow for. For a better file, set gguf.output_type to BF16."
            )
            notes.append(Finding(check="output_tensor", severity="warning", message=message))
    return Score([*notes, *judge_fidelity(fidelity, limits)], fidelity, limits)


def measure_control(store: Store, contents: Contents, baseline: Baseline) -> Fidelity | None:
    """The damage that a file's types for the embedding and the output do by themselves.

    It is made afresh from the baseline, so that no damage to the file under test can excuse itself.
    """
    server, embedding, output = baseline.subject.server, contents.embedding_type, contents.output_type
    assert isinstance(server, LlamaServer) and baseline.reference
    # A fork's own types have no name here.
    if not (embedding and output and embedding.isidentifier() and output.isidentifier()):
        return None
    try:
        control = quantize_ends(store, server.llama, server.artifact, embedding, output)
        return logits.measure_fidelity(store, server.llama, control, baseline.reference)
    except BadArtifactError:
        return None
