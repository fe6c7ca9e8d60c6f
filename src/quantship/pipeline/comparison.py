"""Compares each passing variant's KL divergence with that of the other sizes, and with the previous release's."""

from collections.abc import Sequence
from dataclasses import replace

from quantship.api.findings import NOT_SCORED, NotRun, has_transformers_reference
from quantship.core.unexpected import to_quantship_error
from quantship.pipeline.evaluate import Evaluation
from quantship.pipeline.outcome import Outcome
from quantship.pipeline.retrieval import NOT_COMPARED
from quantship.registry import format_of, format_of_artifact
from quantship.stages.fidelity.ladder import ScoredQuant, compare_sizes
from quantship.stages.regression import check_variant_regression

_SIZES_NOT_COMPARED = NotRun(
    check="ladder",
    reason="The check that larger variants score better than smaller ones covers only llama.cpp's standard types.",
)


def list_scored_quants(outcomes: Sequence[Outcome]) -> list[ScoredQuant]:
    """List the passing variants that others are compared with."""
    scored = []
    for outcome in outcomes:
        facts, is_stock = outcome.facts, not (outcome.tuning or outcome.repairs)
        report = outcome.runs[0].report if outcome.passed and format_of(outcome.name).compares_sizes else None
        if report and report.fidelity and facts and facts.size_bytes and facts.layer_bits_per_weight:
            fidelity = report.file_fidelity or report.fidelity
            scored.append(ScoredQuant(outcome.name, facts.size_bytes, facts.layer_bits_per_weight, fidelity, is_stock))
    return scored


def compare_variant(evaluation: Evaluation, outcome: Outcome, scored: Sequence[ScoredQuant]) -> Outcome:
    """Compare a passing variant's KL divergence with the previous release's, and with that of the other sizes."""
    context, run, settings = evaluation.context, outcome.scored_run, evaluation.context.recipe.gate
    if not outcome.passed or settings.depth == "static":
        return outcome
    if run and run.report and not run.report.fidelity:  # an embedding model or a reranker
        return outcome.with_notes(NOT_COMPARED)
    if not (run and run.report and run.report.fidelity):
        return outcome.with_notes(NotRun(check=check, reason=NOT_SCORED.reason) for check in ("ladder", "regression"))
    try:
        report, baseline = run.report, evaluation.nearest_baseline(run.engine, run.profile)
        if evaluation.history:
            hashes = [file.sha256 for file in outcome.files.values()]
            earlier = evaluation.history.find_variant(outcome.name, run.engine, run.profile.name, hashes)
            fidelity = run.report.file_fidelity or run.report.fidelity
            in_transformers = has_transformers_reference(report.findings)
            report = report.adding(
                check_variant_regression(
                    fidelity, earlier, settings.regression, has_transformers_reference=in_transformers
                )
            )
        if outcome.artifact and baseline and format_of_artifact(outcome.artifact).compares_sizes:
            others = [quant for quant in scored if quant.variant != outcome.name]
            report = compare_sizes(
                context.store,
                report,
                outcome.artifact,
                others,
                baseline,
                settings,
                needs_another=not evaluation.is_ours,
            )
        else:
            report = report.adding([_SIZES_NOT_COMPARED])
    except Exception as error:
        return replace(outcome, error=to_quantship_error(error))
    return outcome.with_run_replaced(run, replace(run, report=report))
