"""Rejects a source that equals its base model, and a variant that is nearer to the base than to the fine-tune."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from quantship.api.fidelity import FileAccess
from quantship.api.findings import Blame, Finding, Metric, NotRun
from quantship.api.fine_tune import BaseModel, PredictsTopTokens, TopTokens, Window
from quantship.api.stages import Judgement, Origin, Skipped, Stage, StageContext
from quantship.core import progress
from quantship.core.errors import BadArtifactError, QuantshipError, ToolError
from quantship.recipe.gate import GateSettings, register_checks
from quantship.serving.owned import strip_folders
from quantship.serving.server import Server
from quantship.stages.fidelity import prompt_logprobs
from quantship.stages.fine_tune import shifts, text, weights
from quantship.stages.fine_tune.shifts import Share, Shift
from quantship.stages.measuring import compute_needs

FINE_TUNE, METRIC = "fine_tune", "fine_tune_kept"
# Not the stage's `checks`, which would be listed for a model without a base too.
register_checks((FINE_TUNE,))
_HALFWAY = 0.5
_GIVE_TEXT = (
    "Set evaluation.file in the recipe to text like the training data, "
    "or add probes with the answers that the fine-tune has learnt."
)
_SAME_WEIGHTS = Finding(
    check=FINE_TUNE,
    severity="error",
    message="The source has the same weights as its base model, so it holds no fine-tune. Check that the adapter was "
    "trained and merged, and that the source is the trainer's output. To release the model as it is, leave out "
    "--base, or set gate.fine_tune to false in the recipe.",
    blame="source",
)


@dataclass(frozen=True)
class SameWeights:
    """The measurement of a baseline whose source equals its base."""


@dataclass(frozen=True)
class Difference:
    """The positions at which the baseline differs most from the base."""

    text: str
    """A description for messages. It names no file and no probe, since messages are published."""
    compared: int
    shifts: tuple[Shift, ...]
    windows: tuple[Window, ...]


@dataclass(frozen=True)
class Kept:
    share: Share
    blame: Blame
    is_ours: bool


Measured = SameWeights | Difference | Kept | Skipped


class FineTuneStage(Stage[Measured]):
    name = "fine-tune"
    stops_on_failure = True
    depends_on_profile = False
    needs_server = False

    def applies(self, context: StageContext) -> bool:
        has_base = bool(context.origin and context.origin.base)
        return context.trial.plain is None and (has_base or FINE_TUNE in context.settings.required_checks)

    def skipped_checks(self, context: StageContext) -> tuple[str, ...]:
        return (FINE_TUNE,) if self.applies(context) else ()

    def prepare(self, context: StageContext) -> Measured | None:
        trial = context.trial
        if self.applies(context) and (context.is_baseline or (trial.is_ours and isinstance(trial.server, FileAccess))):
            with suppress(BadArtifactError, ToolError):  # the load stage gives a better message
                return self.measure(trial.server, context)
        return None

    def measure(self, server: Server, context: StageContext) -> Measured:
        if prepared := context.measurement_of(FineTuneStage):
            return prepared
        if not (context.origin and context.origin.base):
            return Skipped("The base model is not known. Pass --base.")
        if not context.settings.fine_tune:
            return Skipped("gate.fine_tune is off in the recipe.")
        if context.trial.why_unserved and not isinstance(server, PredictsTopTokens):
            return Skipped(context.trial.why_unserved)
        if context.is_baseline:
            return _compare_with_base(server, context, context.origin, context.origin.base)
        return _score_variant(server, context)

    def judge(self, measured: Measured, baseline: Measured | None, settings: GateSettings) -> Judgement:
        if isinstance(measured, Skipped):
            return Judgement([NotRun(check=FINE_TUNE, reason=measured.reason)])
        if isinstance(measured, SameWeights):
            return Judgement([_SAME_WEIGHTS])
        if isinstance(measured, Difference):
            return Judgement([_describe_difference(measured)])
        assert isinstance(baseline, Difference)
        share = measured.share
        metric = Metric(name=METRIC, value=share.value, interval=share.interval, better="higher")
        return Judgement([*_judge_share(measured, baseline)], [metric])


def _describe_difference(difference: Difference) -> Finding:
    message = (
        f"The source differs most from its base model at {len(difference.shifts)} of {difference.compared:,} positions "
        f"of {difference.text}. There it moves {fmean(shift.size for shift in difference.shifts):.0%} of the "
        "probability to other tokens, on average."
    )
    return Finding(check=FINE_TUNE, severity="info", message=message)


def _judge_share(kept: Kept, difference: Difference) -> Iterator[Finding]:
    share, (low, high) = kept.share.value, kept.share.interval
    figures = (
        f"The variant keeps {share:z.0%} (95% interval {low:z.0%} to {high:z.0%}) of the difference between the "
        f"fine-tune and its base model, at the {len(difference.shifts)} positions of {difference.text} where the two "
        "differ most."
    )
    if high < _HALFWAY:
        next_step = "Choose a variant with more bits."
        if not kept.is_ours:
            next_step = "Check that the file was made from the fine-tune, and not from the base or an unmerged adapter."
        message = f"{figures} So it is nearer to the base than to the fine-tune. {next_step}"
        yield Finding(check=FINE_TUNE, severity="error", message=message, blame=kept.blame)
    elif low < _HALFWAY:
        message = f"{figures} The text does not show whether it is nearer to the fine-tune or to the base. {_GIVE_TEXT}"
        yield Finding(check=FINE_TUNE, severity="warning", message=message)
    else:
        yield Finding(check=FINE_TUNE, severity="info", message=figures)


def _compare_with_base(server: Server, context: StageContext, origin: Origin, base: BaseModel) -> Measured:
    store, traits = context.store, server.traits()
    try:
        if weights.has_same_weights(store, origin.checkpoint.name, *base.pair_weight_files()):
            return SameWeights()
    except (QuantshipError, BadArtifactError) as error:
        return _report_base_error("read", error)
    if not weights.shares_vocabulary(origin.checkpoint, base.checkpoint):
        return Skipped("The base model has another vocabulary than the source. Check --base.")
    if skipped := _explain_no_predictions(server):
        return skipped
    name, texts = text.choose_texts(store, base.recipe, traits.is_chat)
    windows = text.cut_windows(store, origin, texts, base.recipe.evaluation.positions, traits)
    windows, for_base = shifts.adapt_to_base(windows, weights.count_readable_tokens(base.checkpoint))
    try:
        other = base.make_server(server)
        with other.in_place_of(server):
            of_base = _predict(other, context, for_base)
    except (QuantshipError, BadArtifactError) as error:
        return _report_base_error("run", error)
    every = shifts.find_shifts(windows, _predict(server, context, windows), of_base)
    selected = shifts.select_shifts(windows, every)
    if len(selected) < shifts.LEAST_POSITIONS:
        return Skipped(
            f"The source's weights differ from its base model's, but there is no clear difference on {name}: "
            f"{len(selected)} of {len(every):,} positions have {shifts.LEAST_SHIFT:.0%} or more of their probability "
            f"on other tokens, and the check needs {shifts.LEAST_POSITIONS}. {_GIVE_TEXT}"
        )
    return Difference(name, len(every), tuple(selected), tuple(shifts.narrow_windows(windows, selected)))


def _report_base_error(action: str, error: QuantshipError | BadArtifactError) -> Skipped:
    """A fault of the base says nothing against the source."""
    progress.note(f"The base model cannot be {action}, so the source is not compared with it. {error}")
    cause = error.message if isinstance(error, BadArtifactError) else error.cause
    return Skipped(f"The base model cannot be {action}. {strip_folders(cause)}")


def _score_variant(server: Server, context: StageContext) -> Measured:
    # Token ids and probabilities this coarse are the same in every engine, so any engine's baseline will do.
    difference = context.baseline.measurement_of(FineTuneStage) if context.baseline else None
    if not isinstance(difference, Difference):
        return difference or Skipped("The baseline failed.")
    if skipped := _explain_no_predictions(server):
        return skipped
    if skipped := _explain_short_context(server, difference.windows):
        return skipped
    share = shifts.estimate_share(difference.shifts, _predict(server, context, difference.windows))
    blame = server.blame_for_weights() if isinstance(server, FileAccess) else "quantization"
    return Kept(share, blame, context.trial.is_ours)


def _explain_no_predictions(server: Server) -> Skipped | None:
    if server.is_external:
        return Skipped("An endpoint's logits are not scored. Run `quantship check` on the file that it serves.")
    if not (server.has_prompt_logprobs or (isinstance(server, PredictsTopTokens) and server.has_logits)):
        return Skipped(f"This build of {server.title} returns neither logits nor prompt logprobs.")
    return None


def _explain_short_context(server: Server, windows: Sequence[Window]) -> Skipped | None:
    """The windows were cut for the baseline, whose engine or profile may allow a longer context."""
    if isinstance(server, PredictsTopTokens):
        return None
    # The prompt has one more token than the window, and the server generates another.
    needed, context_tokens = max(len(window.tokens) for window in windows) + 2, server.traits().context_tokens
    if not context_tokens or needed <= context_tokens:
        return None
    return Skipped(
        f"The fine_tune check's text needs a context of {needed:,} tokens, and {server.title} serves this "
        f"variant with {context_tokens:,}. Raise the context length in the serving profile."
    )


def _predict(server: Server, context: StageContext, windows: Sequence[Window]) -> list[TopTokens]:
    if not windows:
        return []
    if isinstance(server, PredictsTopTokens):
        return server.predict_top_tokens(context.store, windows)
    needs = compute_needs(server, context.settings, pictures=True)
    return prompt_logprobs.predict_top_tokens(context.store, server, windows, needs)
