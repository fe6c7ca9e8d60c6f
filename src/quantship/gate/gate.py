"""The gate on one variant, engine and profile. It stops at a file that is broken, unloadable or unscorable."""

from dataclasses import dataclass

from quantship.corpus.text import Text
from quantship.engine.llama_server import LlamaServer
from quantship.engine.server import Server
from quantship.errors import BadArtifactError
from quantship.gate import fidelity as logits
from quantship.gate import prompt_logprobs
from quantship.gate.answers import collect_answers
from quantship.gate.behaviour import judge_answers
from quantship.gate.fidelity import Reference
from quantship.gate.limits import judge_fidelity, limits_for
from quantship.gate.load import check_load
from quantship.gate.report import Answer, Fidelity, Finding, GateReport, NotRun
from quantship.gate.speculation import collect_greedy, judge_speculation
from quantship.recipe.model import GateSettings, Limits
from quantship.store.store import Store
from quantship.variant.gguf.artifact import read_contents
from quantship.variant.gguf.quantize import quantize_ends

_CHECKS = ("file", "load", "fidelity", "answers")
_SOURCE_NOT_COMPARED = NotRun(
    check="source", reason="The baseline is the reference; it was not compared with the source in transformers."
)
_STATIC = tuple(NotRun(check=name, reason="The depth is static.") for name in ("fidelity", "answers"))
_NO_BASELINE = NotRun(
    check="fidelity in vLLM", reason="vLLM did not serve the source. The answers were held against llama.cpp's."
)
_PROFILE_NOT_SCORED = NotRun(check="profile fidelity", reason="The file was scored without the profile's flags.")


@dataclass(frozen=True)
class Trial:
    """What is put to the gate."""

    variant: str
    """The repack stands for NVFP4, so this is not always the server's."""
    server: Server
    limit_bits: float | None = None
    """The row of the limits, where the file's own bits per weight are no guide."""
    plain: Server | None = None
    """For a speculative profile: the same without speculation."""
    is_plain_of_another: bool = False
    """Its greedy answers are taken while it is up, to spare a start."""


@dataclass(frozen=True)
class Baseline:
    """What the quants are held against."""

    server: Server
    answers: tuple[Answer, ...] = ()
    reference: Reference | None = None


def gate_baseline(store: Store, trial: Trial, text: Text, settings: GateSettings) -> tuple[GateReport, Baseline | None]:
    """A baseline that fails is nothing to compare with."""
    server = trial.server
    try:
        if settings.depth == "static":
            return GateReport(findings=(), not_run=_STATIC, kernels=check_load(store, server, settings)), Baseline(
                server
            )
        answers, kernels = _talk(store, trial, settings)
        if isinstance(server, LlamaServer):
            reference = logits.compute_reference(store, server.llama, server.artifact, text)
        else:
            reference = prompt_logprobs.compute_reference(store, server, text)
    except BadArtifactError as error:
        return stopped_by(error), None
    report = GateReport(
        findings=tuple(judge_answers(answers, None)),
        not_run=(_SOURCE_NOT_COMPARED,),
        answers=answers,
        fidelity=reference.fidelity,
        kernels=kernels,
    )
    return report, Baseline(server, answers, reference) if report.passed else None


def gate_variant(store: Store, trial: Trial, baseline: Baseline, settings: GateSettings) -> GateReport:
    server = trial.server
    fidelity, limits, not_run = None, None, []
    findings: list[Finding] = []
    try:
        if settings.depth == "static":
            return GateReport(findings=(), not_run=_STATIC, kernels=check_load(store, server, settings))
        if trial.plain:
            with trial.plain.in_use():
                plain = collect_greedy(store, trial.plain, settings)
        answers, kernels = _talk(store, trial, settings)
        if trial.plain and (mode := server.profile.speculative):
            findings += judge_speculation(collect_greedy(store, server, settings), plain, "ngram" in mode.method)
        elif baseline.reference:
            fidelity = _measure(store, server, baseline.reference)
            limits, findings = _judge(store, trial, fidelity, baseline, settings)
            if isinstance(server, LlamaServer) and server.profile.inputs():
                not_run.append(_PROFILE_NOT_SCORED)
        else:
            not_run.append(_NO_BASELINE)
    except BadArtifactError as error:
        return stopped_by(error)
    return GateReport(
        findings=(*judge_answers(answers, baseline.answers), *findings),
        not_run=tuple(not_run),
        answers=answers,
        fidelity=fidelity,
        limits=limits,
        kernels=kernels,
    )


def stopped_by(error: BadArtifactError) -> GateReport:
    later = _CHECKS[_CHECKS.index(error.check) + 1 :]
    return GateReport(
        findings=(Finding(check=error.check, severity="error", message=error.message),),
        not_run=tuple(NotRun(check=name, reason=f"The {error.check} check failed.") for name in later),
    )


def _talk(store: Store, trial: Trial, settings: GateSettings) -> tuple[tuple[Answer, ...], tuple[str, ...]]:
    """The answers, and the kernels that gave them. llama.cpp names none, and so is spared a start."""
    server = trial.server
    kernels = () if isinstance(server, LlamaServer) else check_load(store, server, settings)
    answers = collect_answers(store, server, settings)
    if trial.is_plain_of_another and not any(answer.error for answer in answers):
        collect_greedy(store, server, settings)
    return answers, kernels


def _measure(store: Store, server: Server, reference: Reference) -> Fidelity:
    if isinstance(server, LlamaServer):
        return logits.measure_fidelity(store, server.llama, server.artifact, reference)
    return prompt_logprobs.measure_fidelity(store, server, reference)


def _judge(
    store: Store, trial: Trial, fidelity: Fidelity, baseline: Baseline, settings: GateSettings
) -> tuple[Limits, list[Finding]]:
    server, variant = trial.server, trial.variant
    if trial.limit_bits or not isinstance(server, LlamaServer):
        limits = limits_for(variant, trial.limit_bits or 16, settings)
        return limits, list(judge_fidelity(fidelity, limits))
    contents = read_contents(server.artifact)
    bits, findings = contents.layer_bits_per_weight, []
    limits = limits_for(variant, bits, settings)
    # The control costs a file and a measurement, so it is made only where it could change the verdict.
    is_in_doubt = any(judge_fidelity(fidelity, limits)) and not any(
        judge_fidelity(fidelity, limits_for(variant, 0, settings))
    )
    if is_in_doubt and (control := _measure_control(store, contents.embedding_type, contents.output_type, baseline)):
        limits = limits_for(variant, bits, settings, control)
        if not any(judge_fidelity(fidelity, limits)):
            message = (
                f"Its embedding and output tensor ({contents.output_type}) alone cause a KL divergence of "
                f"{control.kld:.3f}, which the limits allow for. For a better file, set gguf.output_type to BF16."
            )
            findings.append(Finding(check="output_tensor", severity="warning", message=message))
    return limits, [*findings, *judge_fidelity(fidelity, limits)]


def _measure_control(store: Store, embedding: str | None, output: str | None, baseline: Baseline) -> Fidelity | None:
    """Made afresh from the baseline, so that no damage to the file under test can excuse itself."""
    server = baseline.server
    assert isinstance(server, LlamaServer) and baseline.reference
    # A fork's own types have no name here.
    if not (embedding and output and embedding.isidentifier() and output.isidentifier()):
        return None
    try:
        control = quantize_ends(store, server.llama, server.artifact, embedding, output)
        return logits.measure_fidelity(store, server.llama, control, baseline.reference)
    except BadArtifactError:
        return None
