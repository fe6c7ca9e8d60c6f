"""Keeping what came of a release, failures too."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from prefect import task

from quantship import progress
from quantship.corpus.text import Corpus
from quantship.errors import QuantshipError, ServiceError, ToolError
from quantship.locations import home_folder
from quantship.manifest.outcome import Outcome
from quantship.manifest.release import Release
from quantship.plan.request import Request
from quantship.publish import folder, tracking
from quantship.source.checkpoint import Checkpoint
from quantship.store.step import StoredFile
from quantship.tasks.base import OPTIONS, Build
from quantship.unexpected import as_ours


@task(**OPTIONS)
def assemble(
    build: Build, checkpoint: Checkpoint, corpus: Corpus, imatrix: StoredFile | None, outcomes: list[Outcome]
) -> Release:
    return folder.assemble(build.store, build.request, build.llama, checkpoint, corpus, imatrix, outcomes)


@task(**OPTIONS)
def record(build: Build, release: Release) -> Release:
    try:
        with progress.activity("record in MLflow"):
            return replace(release, mlflow_run_id=tracking.record_release(build.store.home, release))
    except ServiceError as error:
        return replace(release, errors=release.errors | {"record": error})


@contextmanager
def sparing_the_others(outcome: Outcome) -> Iterator[None]:
    """Makes any failure this variant's own."""
    try:
        yield
    except Exception as error:
        outcome.error = as_ours(error)


@contextmanager
def recording_a_crash(request: Request) -> Iterator[None]:
    """For the steps without which there is no variant to report on."""
    try:
        yield
    except (ToolError, ServiceError) as error:
        try:
            tracking.record_failure(home_folder(), request.source.name, error)
        except QuantshipError as second:
            progress.note(second.cause)
        raise
