"""The gate on one GGUF, which stops at a file that is not whole, does not load or cannot be scored."""

from dataclasses import dataclass

from quantship.corpus.text import Text
from quantship.errors import BadArtifactError
from quantship.gate.answers import collect_answers
from quantship.gate.behaviour import judge_answers
from quantship.gate.fidelity import Reference, compute_reference, measure_fidelity
from quantship.gate.limits import judge_fidelity, limits_for
from quantship.gate.report import Answer, Fidelity, Finding, GateReport, NotRun
from quantship.recipe.model import GateSettings
from quantship.store.store import Store
from quantship.toolchains.llama_cpp import LlamaCpp
from quantship.variant.gguf.artifact import Artifact, Contents, read_contents
from quantship.variant.gguf.quantize import quantize_ends

_CHECKS = ("file", "load", "fidelity", "answers")
_SOURCE_NOT_COMPARED = NotRun(
    check="source", reason="The BF16 GGUF is the reference; it was not compared with the source in transformers."
)


@dataclass(frozen=True)
class Baseline:
    """What the quants are held against."""

    artifact: Artifact
    answers: tuple[Answer, ...]
    reference: Reference


def gate_baseline(store: Store, llama: LlamaCpp, artifact: Artifact, text: Text) -> tuple[GateReport, Baseline | None]:
    """A baseline that fails is nothing to compare with."""
    try:
        answers = collect_answers(store, llama, artifact, read_contents(artifact))
        reference = compute_reference(store, llama, artifact, text)
    except BadArtifactError as error:
        return _stopped_by(error), None
    findings = tuple(judge_answers(answers, None))
    report = GateReport(
        findings=findings, not_run=(_SOURCE_NOT_COMPARED,), answers=answers, fidelity=reference.fidelity
    )
    return report, Baseline(artifact, answers, reference) if report.passed else None


def gate_variant(
    store: Store, llama: LlamaCpp, artifact: Artifact, baseline: Baseline, settings: GateSettings
) -> GateReport:
    try:
        contents = read_contents(artifact)
        answers = collect_answers(store, llama, artifact, contents)
        fidelity = measure_fidelity(store, llama, artifact, baseline.reference)
    except BadArtifactError as error:
        return _stopped_by(error)
    findings = judge_answers(answers, baseline.answers)
    bits = contents.layer_bits_per_weight
    limits = limits_for(artifact.variant, bits, settings)
    # The control costs a file and a measurement, so it is made only where it could change the verdict.
    is_in_doubt = any(judge_fidelity(fidelity, limits)) and not any(
        judge_fidelity(fidelity, limits_for(artifact.variant, 0, settings))
    )
    if is_in_doubt and (control := _measure_control(store, llama, contents, baseline)):
        limits = limits_for(artifact.variant, bits, settings, control)
        if not any(judge_fidelity(fidelity, limits)):
            message = (
                f"Its embedding and output tensor ({contents.output_type}) alone cause a KL divergence of "
                f"{control.kld:.3f}, which the limits allow for. For a better file, set gguf.output_type to BF16."
            )
            findings.append(Finding(check="output_tensor", severity="warning", message=message))
    findings += judge_fidelity(fidelity, limits)
    return GateReport(findings=tuple(findings), answers=answers, fidelity=fidelity, limits=limits)


def _measure_control(store: Store, llama: LlamaCpp, contents: Contents, baseline: Baseline) -> Fidelity | None:
    """Made afresh from the baseline, so that no damage to the file under test can excuse itself."""
    embedding, output = contents.embedding_type, contents.output_type
    # A fork's own types have no name here.
    if not (embedding and output and embedding.isidentifier() and output.isidentifier()):
        return None
    try:
        control = quantize_ends(store, llama, baseline.artifact, embedding, output)
        return measure_fidelity(store, llama, control, baseline.reference)
    except BadArtifactError:
        return None


def _stopped_by(error: BadArtifactError) -> GateReport:
    later = _CHECKS[_CHECKS.index(error.check) + 1 :]
    return GateReport(
        findings=(Finding(check=error.check, severity="error", message=error.message),),
        not_run=tuple(NotRun(check=name, reason=f"The {error.check} check failed.") for name in later),
    )
