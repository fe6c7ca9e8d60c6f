"""Gates an export by its emulated KL divergence, against that of a control made from the same model."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from quantship.api.emulation import Emulation
from quantship.api.fidelity import FileAccess
from quantship.api.findings import Fidelity, Finding, Metric, Notes, group_findings, not_run
from quantship.api.stages import Judgement, Skipped, Stage, StageContext
from quantship.core.errors import BadArtifactError
from quantship.recipe.gate import GateSettings, Limits, register_checks
from quantship.serving.server import Server
from quantship.source.transformers_run import CannotRunError
from quantship.stages.fidelity.limits import EXPECTED_KLD, compute_limits, judge_fidelity

# Not the stage's `checks`, which would be listed for every format.
_CHECKS = ("emulation", "control")
register_checks(_CHECKS)
# With a calibrated scale, the peak input of a typical chunk is about 1 or less.
_HIGHEST_INPUT_PEAK = 3
_BY_THE_TABLE = (
    "Neither the export's own arithmetic nor a control of this model was run in torch, "
    "so the limits come from the table by bits per weight, which catches only a broken file."
)


@dataclass(frozen=True)
class EmulatedScore:
    variant: str
    emulation: Emulation
    of_proxy: Fidelity | None = None
    """The engine's score, if it served only a conversion of the weights."""


class EmulationStage(Stage[EmulatedScore | Skipped]):
    """Runs on the variants whose format has an emulator. Its figure replaces that of a proxy."""

    name = "emulation"
    depends_on_profile = False

    def applies(self, context: StageContext) -> bool:
        return context.trial.emulator is not None and context.trial.plain is None

    def skipped_checks(self, context: StageContext) -> tuple[str, ...]:
        return _CHECKS if self.applies(context) else ()

    def prepare(self, context: StageContext) -> EmulatedScore | Skipped | None:
        if self.applies(context):
            with suppress(BadArtifactError):  # `measure` raises it again, after the load stage
                return _emulate(context)
        return None

    def measure(self, server: Server, context: StageContext) -> EmulatedScore | Skipped:
        score, report = context.measurement_of(EmulationStage) or _emulate(context), context.report
        if isinstance(score, EmulatedScore) and isinstance(server, FileAccess):
            return replace(score, of_proxy=report.file_fidelity or report.fidelity)
        return score

    def judge(
        self, measured: EmulatedScore | Skipped, baseline: EmulatedScore | Skipped | None, settings: GateSettings
    ) -> Judgement:
        if isinstance(measured, Skipped):
            return Judgement(not_run(_CHECKS, measured.reason))
        emulation = measured.emulation
        limits = compute_limits(measured.variant, emulation.limit_bits, settings, emulation.control)
        notes: Notes = [*_judge_scores(measured, limits, settings), *_judge_input_scales(emulation), *emulation.not_run]
        expected = Metric(name=EXPECTED_KLD, value=emulation.control.kld, unit="nats", better="lower")
        if not measured.of_proxy:
            return Judgement(notes, [_make_metric("emulated_kld", emulation.fidelity), expected])
        metrics = [_make_metric("weights_only_kld", measured.of_proxy), expected]
        return Judgement(notes, metrics, {"fidelity": emulation.fidelity, "file_fidelity": None, "limits": limits})


def find_export_control(context: StageContext) -> Fidelity | None:
    score = context.measurement_of(EmulationStage)
    return score.emulation.control if isinstance(score, EmulatedScore) else None


def widen_limits(limits: Limits, control: Fidelity | None, variant: str, settings: GateSettings) -> Limits:
    """Take the wider of the table's limit and the control's for each figure, so that a sensitive model can pass."""
    if not control:
        return limits
    table, needed = limits.model_dump(), compute_limits(variant, 0, settings, control).model_dump()
    return Limits(**{name: (min if name.startswith("min_") else max)(table[name], needed[name]) for name in table})


def _emulate(context: StageContext) -> EmulatedScore | Skipped:
    trial, origin, baseline = context.trial, context.origin, context.baseline
    assert trial.emulator
    if not (origin and (baseline or trial.source_text)):
        return Skipped("The baseline failed." if origin else "This check needs --source.")
    if not context.settings.transformers:
        return Skipped(f"gate.transformers is off in the recipe. {_BY_THE_TABLE}")
    trial.server.stop()
    try:
        return EmulatedScore(trial.variant, trial.emulator(origin.toolchain()))
    except CannotRunError as error:
        return Skipped(f"{error} {_BY_THE_TABLE}")


def _judge_scores(score: EmulatedScore, limits: Limits, settings: GateSettings) -> Iterator[Finding]:
    fidelity, expected = score.emulation.fidelity, score.emulation.control.kld
    errors = list(judge_fidelity(fidelity, limits))
    for error in errors:
        message = f"{error.message} The export was emulated in torch, as vLLM computes it."
        if error.check == "kld":
            message += f" Plain rounding of the same layers of this model gives {expected:.4g}."
        yield error.model_copy(update={"message": message, "blame": "quantization"})
    usual = compute_limits(score.variant, score.emulation.limit_bits, settings).max_kld
    if not errors and usual and fidelity.kld > usual:
        message = (
            f"This model is sensitive to {score.variant}: the KL divergence is {fidelity.kld:.4g}, and plain rounding "
            f"of the same layers gives {expected:.4g}. Most models stay under {usual:.4g}. "
            "For a better export, quantize fewer layers with modelopt.layers or modelopt.exclude in the recipe."
        )
        yield Finding(check="control", severity="warning", message=message)


def _judge_input_scales(emulation: Emulation) -> Iterator[Finding]:
    """Reject a scale that is far too small, even in one layer whose damage the mean KL divergence would hide."""
    peaks = emulation.input_peaks.items()
    layers = [f"{name} ({peak:,.1f} times too small)" for name, peak in peaks if peak > _HIGHEST_INPUT_PEAK]
    problem = "Layers whose input_scale clips the activations of ordinary text"
    next_step = "Calibrate again, on more varied text."
    yield from group_findings("input_scale", problem, layers, next_step, blame="quantization")


def _make_metric(name: str, fidelity: Fidelity) -> Metric:
    spread = 1.96 * fidelity.kld_error
    interval = (max(0, fidelity.kld - spread), fidelity.kld + spread)
    return Metric(name=name, value=fidelity.kld, unit="nats", interval=interval, better="lower")
