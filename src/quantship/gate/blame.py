"""Names the first stage at which a fault appears, with a control experiment where one can tell."""

from collections.abc import Callable
from contextlib import suppress

from quantship.engine.endpoint import Endpoint
from quantship.engine.llama_server import LlamaServer
from quantship.engine.server import Server
from quantship.errors import BadArtifactError, QuantshipError
from quantship.gate.behaviour.examine import Subject, examine, role_of
from quantship.gate.report import Blame, GateReport, blamed, errors_in
from quantship.gate.source.answers import source_answers
from quantship.gate.symptoms.answer import answer_symptoms
from quantship.gate.transcript import Answer
from quantship.gate.trial import Origin, Trial
from quantship.profile.profile import Profile
from quantship.recipe.serve import ServeSettings
from quantship.variant.gguf.artifact import Artifact, read_contents
from quantship.variant.names import FP8_GGUF

_SERVING = {"stall", "crash", "answer"}
_FIDELITY = {"fidelity", "kld", "kld_p99", "top_token_agreement", "perplexity_ratio"}
_CONVERTED = {"hyperparameters", "special_tokens", "tokenizer", "chat_template"}
_RUINED = {"garbage", "flood", "empty"}
_UNQUANTIZED_BITS = 15
_SOURCE_PROMPTS, _SOURCE_TOKENS = 6, 48
_GIVE_THE_SOURCE = "To tell the source from the file and the engine, check the file with --source."
_ANOTHER_PASSED = "The same file passed in this engine with another profile."
_BARE_PASSED = "The same file passes without the profile's flags."


def of_the_file(
    report: GateReport, file: Artifact | None, *, is_ours: bool, is_baseline: bool, has_source: bool
) -> GateReport:
    """For what the static checks find. `file` is None for a checkpoint."""
    checks = {error.check for error in errors_in(report.findings)}
    if is_baseline:
        return blamed(report, "conversion", "The fault is already in the unquantized file.")
    if is_ours or (has_source and file is None):
        return blamed(report, "quantization", "The fault is not in what it was quantized from.")
    if "file" in checks:
        return blamed(report, "unknown", "Compare its hash with the publisher's, to tell a bad copy from a bad file.")
    if checks & _CONVERTED and file is not None:
        return blamed(report, "conversion", "The converter writes this part of a file, and quantization copies it.")
    if not has_source or file is None:
        return blamed(report, "unknown", _GIVE_THE_SOURCE)
    stage = _stage_of_the_weights(file)
    return blamed(report, stage, "The source does not have this fault.")


def of_loading(
    report: GateReport, trial: Trial, loads: Callable[[Server], bool], *, is_baseline: bool, has_source: bool
) -> GateReport:
    server, checks = trial.server, {error.check for error in errors_in(report.findings)}
    if trial.another_profile_passed:
        return blamed(report, "profile", _ANOTHER_PASSED)
    if bare := _without_flags(server):
        with suppress(QuantshipError), bare.in_place_of(server):  # a large model may not start without its flags
            if loads(bare):
                return blamed(report, "profile", _BARE_PASSED)
    if isinstance(server, Endpoint):
        return blamed(report, "unknown", "To tell the file from the server's flags, check the file that it serves.")
    if not isinstance(server, LlamaServer) and (is_baseline or trial.is_ours):
        return blamed(report, "engine", "vLLM was given the source's own tokenizer and template, and sound weights.")
    if "crash" in checks or ("load" in checks and (is_baseline or not trial.is_ours)):
        return blamed(report, "unknown", "To tell the file from the engine, load it in another build of the engine.")
    file = server.artifact if isinstance(server, LlamaServer) else None
    return of_the_file(report, file, is_ours=trial.is_ours, is_baseline=is_baseline, has_source=has_source)


def of_the_baseline(report: GateReport, trial: Trial, subject: Subject, origin: Origin) -> GateReport:
    checks = {error.check for error in errors_in(report.findings)}
    if not checks & _FIDELITY and (why := _is_the_profile(report, trial, subject, None, is_baseline=True)):
        return blamed(report, "profile", why)
    if checks <= _SERVING:
        return blamed(report, "engine", "The server failed on a file that it had loaded and that passed every scan.")
    trial.server.stop()
    is_broken = _source_is_broken(report, subject, origin, checks)
    if is_broken:
        return blamed(report, "source", "The source's answers in transformers are broken too.")
    if is_broken is not None and (report.source_fidelity or not isinstance(trial.server, LlamaServer)):
        return blamed(report, "engine", "The weights are the source's, which answers soundly in transformers.")
    if is_broken is not None:
        why = "The source answers soundly in transformers. To tell the converter from the engine, compare their logits"
        return blamed(report, "unknown", f"{why}: use the standard depth with gate.transformers.")
    why = "To tell the source from the converter and the engine, talk to it in transformers, which could not run here."
    return blamed(report, "unknown", why)


def of_a_variant(report: GateReport, trial: Trial, subject: Subject, source: Subject | None) -> GateReport:
    server, checks = trial.server, {error.check for error in errors_in(report.findings) if not error.blame}
    stage = _stage_of_the_weights(server.artifact) if isinstance(server, LlamaServer) else "quantization"
    if not checks:
        return report
    if trial.another_profile_passed:
        return blamed(report, "profile", _ANOTHER_PASSED)
    if checks & _FIDELITY:
        return blamed(report, stage, "Its logits are far from those of the baseline in the same engine.")
    if why := _is_the_profile(report, trial, subject, source, is_baseline=False):
        return blamed(report, "profile", why)
    if checks <= _SERVING:
        return blamed(report, "engine", "The server stalled, died or failed requests; its answers were not at fault.")
    if isinstance(server, Endpoint):
        return blamed(report, "unknown", "To tell the file from its server, check the file with --source.")
    if source is None:
        return blamed(report, "unknown", _GIVE_THE_SOURCE)
    if source.server.engine != server.engine:
        return blamed(report, "unknown", "The baseline ran in another engine. Set vllm.baseline to always to tell.")
    if report.fidelity and _is_ruined_in_serving(report):
        return blamed(report, "engine", "Its logits are sound when scored, yet what the server generates is ruined.")
    return blamed(report, stage, "The baseline does not do this in the same engine.")


def _stage_of_the_weights(file: Artifact) -> Blame:
    try:
        is_unquantized = read_contents(file).bits_per_weight > _UNQUANTIZED_BITS and file.variant != FP8_GGUF
    except BadArtifactError:
        return "unknown"
    return "conversion" if is_unquantized else "quantization"


def _is_the_profile(
    report: GateReport, trial: Trial, subject: Subject, source: Subject | None, *, is_baseline: bool
) -> str | None:
    """Asks the same again, of the same file without the profile's flags."""
    server = trial.server
    if trial.another_profile_passed:
        return _ANOTHER_PASSED
    if not (bare := _without_flags(server)):
        return None
    try:
        with bare.in_place_of(server):
            again = Subject(subject.store, bare, subject.settings)
            control = examine(again, source, "source" if is_baseline else role_of(again, source))
    except (QuantshipError, BadArtifactError):
        return None  # a large model may not even start without its flags
    # Without its tool parser a server is spared the tools, which proves nothing.
    skipped = {note.check for note in control.not_run} - {note.check for note in report.not_run}
    skipped &= {"tools", "thinking", "longest prompts"}
    is_spared = bool(skipped) and not any(error.check in _RUINED for error in errors_in(report.findings))
    return _BARE_PASSED if control.passed and not is_spared else None


def _without_flags(server: Server) -> Server | None:
    defaults = ServeSettings()
    bare = Profile(name="bare", args=(defaults.vllm if server.engine == "vllm" else defaults.llama_cpp).args)
    return None if server.profile.inputs() in ({}, bare.inputs()) else server.with_profile(bare)


def _source_is_broken(report: GateReport, subject: Subject, origin: Origin, checks: set[str]) -> bool | None:
    """None where transformers cannot say."""
    if not subject.settings.transformers:
        return None
    is_chat, kinds = subject.server.traits().is_chat, checks | _RUINED
    answers = [each for each in report.transcripts if isinstance(each, Answer)]
    answers.sort(key=lambda answer: not _shows(kinds, answer.text, answer.prompt, is_chat))
    prompts = list(dict.fromkeys(answer.prompt for answer in answers))[:_SOURCE_PROMPTS] or ["Why is the sky blue?"]
    texts = source_answers(
        subject.store, origin.toolchain(), origin.checkpoint, prompts, is_chat, _SOURCE_TOKENS, origin.allow_code
    )
    if texts is None:
        return None
    return any(_shows(kinds, text, prompt, is_chat) for text, prompt in zip(texts, prompts, strict=True))


def _shows(kinds: set[str], text: str, prompt: str, is_chat: bool) -> bool:
    return any(symptom.kind in kinds for symptom in answer_symptoms(text, prompt=prompt, is_chat=is_chat))


def _is_ruined_in_serving(report: GateReport) -> bool:
    """Rounding makes a model clumsy on all prompts. It does not ruin most answers, or all past one length."""
    kinds = _RUINED & {error.check for error in errors_in(report.findings)}
    for exercise in {rate.exercise for rate in report.rates}:
        rates = [rate for rate in report.rates if rate.exercise == exercise and rate.check in kinds]
        if rates and sum(rate.failed - (rate.source_failed or 0) for rate in rates) >= max(3, rates[0].samples / 4):
            return True
    return False
