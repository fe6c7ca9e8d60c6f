"""Turns the estimate of a release's hours into the stages that its progress display shows."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from quantship.core.progress import SHARED, Estimate, Stage
from quantship.core.step import label_of
from quantship.core.store import RECORD
from quantship.recipe.variants import BASELINE
from quantship.registry import STAGES

_STEP_KINDS = {"quantize": ("quantize", "tune", "repack"), "gate": ("load",)}
"""The steps that show that a stage has run before, where they are not named after it."""


def list_stages(seconds: Mapping[Stage, float], home: Path, model: str) -> dict[Stage, Estimate]:
    shown: defaultdict[Stage, float] = defaultdict(float)
    for stage, stage_seconds in seconds.items():
        # A measurement that several variants share is made in the build of the first one that needs it.
        first = next((each for each in seconds if each.variant and each.name == stage.name), stage)
        shown[_name_for_display(stage if stage.variant else first)] += stage_seconds
    return {stage: Estimate(total, _may_be_stored(stage, home, model)) for stage, total in shown.items()}


def _name_for_display(stage: Stage) -> Stage:
    if stage == Stage("start"):
        return Stage("release")  # Prefect has started by now, which leaves the card and MLflow
    if any(stage.name == each.name for each in STAGES):
        return Stage("gate", stage.variant)
    if stage.variant == SHARED or stage.name in ("gate", "benchmark"):
        return stage
    return Stage("convert" if stage.variant == BASELINE else "quantize", stage.variant)


def _may_be_stored(stage: Stage, home: Path, model: str) -> bool:
    """Whether the store has a step of this stage, by its name: its key depends on files that may not exist yet."""
    folders = f"{label_of(f'{model} {stage.variant}')}-{'?' * 16}"
    kinds = _STEP_KINDS.get(stage.name, (stage.name,))
    return any(any(home.glob(f"store/{kind}/{folders}/{RECORD}")) for kind in kinds)
