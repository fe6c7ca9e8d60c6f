"""Making tuned GGUFs, and repairs."""

from prefect import task

from quantship.tasks.base import OPTIONS
from quantship.tuning import repair
from quantship.tuning import tune as tuning
from quantship.tuning.tuner import Tuner
from quantship.variant.gguf.artifact import Artifact


@task(task_run_name="tune {variant}", **OPTIONS)
def tune(tuner: Tuner, variant: str) -> tuning.Tuned:
    return tuning.tune(tuner, variant)


@task(task_run_name="repair {rejected.variant}", **OPTIONS)
def raise_tensors(tuner: Tuner, rejected: Artifact, more_bytes: int) -> repair.Raised:
    return repair.raise_tensors(tuner, rejected, more_bytes)


@task(task_run_name="repair {variant}", **OPTIONS)
def spare_layers(tuner: Tuner, variant: str, more_bytes: int) -> repair.Raised:
    return repair.spare_layers(tuner, variant, more_bytes)
