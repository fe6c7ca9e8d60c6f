"""Making GGUF files."""

from pathlib import Path

from prefect import task

from quantship.corpus.text import Corpus
from quantship.engine.imatrix import compute_imatrix
from quantship.profile.profile import Profile
from quantship.source.checkpoint import Checkpoint
from quantship.store.step import StoredFile
from quantship.tasks.base import OPTIONS, Build
from quantship.variant.gguf import convert as conversion
from quantship.variant.gguf import draft as drafts
from quantship.variant.gguf import quantize as quantization
from quantship.variant.gguf.artifact import Artifact
from quantship.variant.gguf.imatrix import own_imatrix


@task(**OPTIONS)
def convert(build: Build, checkpoint: Checkpoint) -> Artifact:
    return conversion.convert(build.store, build.llama, checkpoint, build.recipe)


@task(**OPTIONS)
def convert_draft(build: Build, draft: Checkpoint, checkpoint: Checkpoint, profile: Profile) -> Artifact:
    target = checkpoint if drafts.needs_its_target(profile) else None
    return drafts.convert_draft(build.store, build.llama, draft, target, build.recipe.source.allow_code)


@task(**OPTIONS)
def imatrix(build: Build, baseline: Artifact, corpus: Corpus) -> StoredFile | None:
    if isinstance(build.recipe.gguf.imatrix, Path):
        return own_imatrix(build.store, build.recipe.gguf.imatrix)
    if build.recipe.gguf.imatrix == "none" or not corpus.calibration:
        return None
    return compute_imatrix(build.store, build.llama, baseline, corpus.calibration)


@task(task_run_name="quantize {variant}", **OPTIONS)
def quantize(build: Build, baseline: Artifact, variant: str, imatrix: StoredFile | None) -> Artifact:
    return quantization.quantize(build.store, build.llama, baseline, variant, imatrix, build.recipe.gguf.output_type)


@task(task_run_name="split {artifact.variant}", **OPTIONS)
def split(build: Build, artifact: Artifact) -> Artifact:
    if artifact.variant not in build.request.variants.names:
        return artifact  # a baseline that is not released may be any size
    return quantization.split(build.store, build.llama, artifact, build.recipe.gguf.split_above_gb)
