"""The gate: runs a list of stages on one variant, engine and profile. Call it inside `server.in_use()`."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from quantship.api.fidelity import Reference
from quantship.api.findings import Finding, GateReport, NotRun, errors_in, not_run
from quantship.api.stages import Baseline, Origin, PreviousResult, Stage, StageContext, Trial
from quantship.core.errors import BadArtifactError
from quantship.core.store import Store
from quantship.corpus.text import Text
from quantship.recipe.gate import GateSettings
from quantship.recipe.model import Recipe
from quantship.serving.server import EngineCrashError, Server
from quantship.stages import blame
from quantship.stages.measuring import find_task

_EARLIER_FAILURE = "An earlier check failed."
_CHECKS_AGAINST_THE_BASELINE = ("fidelity", "control", "ladder", "regression", "rates")


@dataclass(frozen=True)
class Gate:
    store: Store
    settings: GateSettings
    origin: Origin | None
    stages: Sequence[Stage[Any]]
    recipe: Recipe = field(default_factory=Recipe)

    def load(self, trial: Trial) -> GateReport:
        """Run only the stages of the static depth: start the engine, and check its tokenizer and chat template."""
        gate = self._for(trial)
        return gate._run(self._make_context(trial), gate._load_stages).report

    def baseline(
        self, trial: Trial, text: Text, earlier: PreviousResult | None = None
    ) -> tuple[GateReport, Baseline | None]:
        """Gate the unquantized model. Only if it passes is there a Baseline to compare variants with."""
        context = replace(self._make_context(trial), is_baseline=True, text=text, previous=earlier)
        if trial.why_unserved:
            context = _add_notes(context, not_run(["load"], trial.why_unserved))
        context = self._run_all(context)
        if not context.report.passed:
            return context.report, None
        reference = next((each for each in context.measurements.values() if isinstance(each, Reference)), None)
        return context.report, Baseline(trial.server, reference, context.measurements, trial.why_unserved)

    def variant(self, trial: Trial, baseline: Baseline | None) -> GateReport:
        return self._run_all(replace(self._make_context(trial), baseline=baseline)).report

    def _make_context(self, trial: Trial) -> StageContext:
        return StageContext(self.store, self.settings, self.origin, trial, recipe=self.recipe)

    def _for(self, trial: Trial) -> "Gate":
        """Keep the stages that suit what the model does."""
        task = find_task(trial.server, self.origin)
        return replace(self, stages=[stage for stage in self.stages if task in stage.tasks])

    def _run_all(self, context: StageContext) -> StageContext:
        gate = self._for(context.trial)
        unsuited = self._list_checks(context) - gate._list_checks(context)
        context = gate._run(gate._prepare(context), gate.stages)
        unlisted = unsuited - {note.check for note in context.report.not_run}
        required = [check for check in self.settings.required_checks if check in unlisted]
        return _add_notes(context, not_run(required, "This check does not apply to this kind of model."))

    def _list_checks(self, context: StageContext) -> set[str]:
        return {check for stage in self.stages for check in (*stage.checks, *stage.skipped_checks(context))}

    @property
    def _load_stages(self) -> list[Stage[Any]]:
        return [stage for stage in self.stages if stage.min_depth == "static"]

    def _prepare(self, context: StageContext) -> StageContext:
        prepared, plain = {}, context.trial.plain
        with plain.in_use() if plain else nullcontext():
            for stage in self.stages:
                if self.settings.reaches(stage.min_depth) and (measured := stage.prepare(context)) is not None:
                    prepared[stage.name] = measured
        return replace(context, measurements=prepared)

    def _run(self, context: StageContext, stages: Sequence[Stage[Any]]) -> StageContext:
        """Run the stages, list the checks that an error cut off, and assign blame."""
        context, last = run_stages(context, stages)
        failed_to_load = last in self._load_stages
        if last:
            later = self.stages[self.stages.index(last) + 1 :]
            unfinished = later if last.name in context.measurements else [last, *later]
            checks = [check for stage in unfinished for check in stage.skipped_checks(context)]
            if context.is_baseline and not failed_to_load:
                checks = [check for check in checks if check not in _CHECKS_AGAINST_THE_BASELINE]
            context = _add_notes(context, not_run(checks, _EARLIER_FAILURE))
        if all(error.blame for error in errors_in(context.report.findings)):
            return context
        return replace(context, report=self._assign_blame(context, failed_to_load))

    def _assign_blame(self, context: StageContext, failed_to_load: bool) -> GateReport:
        stages = self._load_stages if failed_to_load else [stage for stage in self.stages if stage.depends_on_profile]

        def retest(server: Server) -> GateReport:
            trial = replace(context.trial, server=server, plain=None, is_plain_of_another=False)
            control = replace(context, trial=trial, report=GateReport(findings=()), measurements={})
            return run_stages(control, stages)[0].report

        if failed_to_load:
            return blame.blame_load_failure(context, retest)
        if context.is_baseline:
            return blame.blame_baseline(context, retest)
        return blame.blame_variant(context, retest)


def run_stages(context: StageContext, stages: Iterable[Stage[Any]]) -> tuple[StageContext, Stage[Any] | None]:
    """Measure and judge each stage in turn. Also return the stage that ended the run early, if one did."""
    for stage in stages:
        if not context.settings.reaches(stage.min_depth):
            reason = f"This check needs --depth {stage.min_depth} or deeper, and the depth is {context.settings.depth}."
            context = _add_notes(context, not_run(stage.skipped_checks(context), reason))
        elif stage.needs_server and (why := context.trial.why_unserved):
            context = _add_notes(context, not_run(stage.skipped_checks(context), why))
        elif stage.applies(context):
            errors_before = len(errors_in(context.report.findings))
            try:
                context = _run_stage(stage, context)
            except (BadArtifactError, EngineCrashError) as error:
                check = error.check if isinstance(error, BadArtifactError) else "crash"
                finished = {name: each for name, each in context.measurements.items() if name != stage.name}
                context = replace(context, measurements=finished)
                return _add_notes(context, [Finding(check=check, severity="error", message=error.message)]), stage
            if stage.stops_on_failure and len(errors_in(context.report.findings)) > errors_before:
                return context, stage
    return context, None


def list_checks_after_load(stages: Iterable[Stage[Any]]) -> tuple[str, ...]:
    """Return the checks that cannot run on a variant that no engine loads."""
    return tuple(check for stage in stages if stage.min_depth != "static" for check in stage.checks)


def _run_stage(stage: Stage[Any], context: StageContext) -> StageContext:
    measured = stage.measure(context.trial.server, context)
    if isinstance(measured, NotRun):
        return _add_notes(context, [measured])
    of_the_baseline = context.baseline.measurements.get(stage.name) if context.baseline else None
    judgement = stage.judge(measured, of_the_baseline, context.settings)
    metrics = (*context.report.metrics, *judgement.metrics)
    report = context.report.adding(judgement.notes, metrics=metrics, **judgement.details)
    return replace(context, report=report, measurements={**context.measurements, stage.name: measured})


def _add_notes(context: StageContext, notes: Iterable[Finding | NotRun]) -> StageContext:
    return replace(context, report=context.report.adding(notes))
