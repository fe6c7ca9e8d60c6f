"""Decides when a release does without a served baseline, and takes only its logits."""

from collections.abc import Collection
from contextlib import suppress

from quantship.api.engines import Engine
from quantship.api.fidelity import FileAccess
from quantship.api.stages import Trial
from quantship.core.errors import BadArtifactError
from quantship.pipeline.outcome import Outcome, Run
from quantship.pipeline.plan import Engines
from quantship.recipe.gate import GateSettings
from quantship.recipe.variants import BASELINE
from quantship.registry import BASELINE_FORMAT, format_of
from quantship.stages.measuring import compute_needs

ONLY_IN_TRANSFORMERS = "The variants will be compared with the source in transformers only."


def converts_only_for_proxies(engines: Engines, variants: Collection[str]) -> bool:
    """Whether each variant has an engine that needs no conversion, so that a model that has none can be released."""
    native = ([each for each in engines.loading(format_of(name)) if _loads_checkpoints(each)] for name in variants)
    return BASELINE not in variants and all(native)


def list_stand_ins(engines: Engines, baseline: Outcome) -> list[Engine]:
    """List the engines that get the source's logits from transformers as their baseline, for lack of a conversion."""
    if baseline.artifact or baseline.has_ended or any(map(_loads_checkpoints, engines.with_baseline)):
        return []
    return list(filter(_loads_checkpoints, engines.in_use))


def explain_unserved(trial: Trial, settings: GateSettings) -> str | None:
    """Return why this baseline's server is not to be started, if there is a reason."""
    server = trial.server
    if trial.source_text:
        return f"{server.title} does not serve the source model here, so only its logits were taken, in transformers."
    # A file that is to be released must be served, and an embedding model is scored only through its server.
    if not isinstance(server, FileAccess) or trial.is_released:
        return None
    with suppress(BadArtifactError):  # the load stage reports it
        if not server.traits().retrieval and server.exceeds_memory(compute_needs(server, settings, pictures=True)):
            return f"The {server.variant} baseline exceeds this machine's memory, so only its logits were taken."
    return None


def was_served(run: Run) -> bool:
    return not (run.report and any(note.check == "load" for note in run.report.not_run))


def _loads_checkpoints(engine: Engine) -> bool:
    return not engine.loads(BASELINE_FORMAT)
