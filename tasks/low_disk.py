"""Low-disk mode: each variant goes to the Hub as soon as it has passed."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from prefect import task

from quantship.manifest.outcome import Outcome
from quantship.publish.uploads import Uploads
from quantship.tasks.base import OPTIONS, Build
from quantship.variant.gguf.artifact import Artifact
from quantship.variant.modelopt.export import Export


@contextmanager
def uploading(build: Build, owner: str | None) -> Iterator[Uploads | None]:
    """Around the variants, the assembly and the commit. It gives None unless the recipe asks for the mode."""
    if owner is None or not build.recipe.resources.low_disk:
        yield None
        return
    with closing(Uploads(build.store, build.request, owner)) as uploads:
        yield uploads


def offload(uploads: Uploads | None, outcome: Outcome) -> Outcome:
    """After the variant's last server has stopped: from here on, only its headers can be read."""
    if uploads and outcome.passed:
        # Not in the task, which Prefect may hand a copy of the outcome.
        outcome.artifact = _upload(uploads, outcome)
    return outcome


@task(task_run_name="upload {outcome.name}", **OPTIONS)
def _upload(uploads: Uploads, outcome: Outcome) -> Artifact | Export | None:
    return uploads.offload(outcome)
