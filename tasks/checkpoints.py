"""Making and auditing NVFP4 and FP8 checkpoints."""

from prefect import task

from quantship.corpus.text import Corpus
from quantship.gate import audit as auditing
from quantship.gate.report import Finding
from quantship.source.checkpoint import Checkpoint
from quantship.tasks.base import OPTIONS, Build
from quantship.variant.gguf.artifact import Artifact
from quantship.variant.modelopt import quantize as quantization
from quantship.variant.modelopt import repack as repacking
from quantship.variant.modelopt.export import Export


@task(task_run_name="quantize {variant}", **OPTIONS)
def quantize(
    build: Build, checkpoint: Checkpoint, corpus: Corpus, variant: str, spared: tuple[str, ...] = ()
) -> Export:
    """`spared` are layers to leave unquantized, beside those of the recipe."""
    settings = build.recipe.modelopt.model_copy(update={"exclude": build.recipe.modelopt.exclude + spared})
    recipe = build.recipe.model_copy(update={"modelopt": settings})
    return quantization.quantize(
        build.store, build.modelopt, checkpoint, corpus, recipe, variant, build.request.builder
    )


@task(task_run_name="audit {export.variant}", **OPTIONS)
def audit(build: Build, export: Export, checkpoint: Checkpoint) -> list[Finding]:
    return auditing.audit(build.store, build.modelopt, export, checkpoint)


@task(task_run_name="repack {export.variant}", **OPTIONS)
def repack(build: Build, export: Export) -> Artifact:
    return repacking.repack(build.store, build.llama, export, build.recipe.source.allow_code)
