"""From a request to a checkpoint on disk, with the tools and the text to work on it."""

from dataclasses import replace

from prefect import task

from quantship import progress
from quantship.corpus.text import Corpus, gather_documents, render_corpus
from quantship.locations import home_folder
from quantship.plan.request import Request, make_request
from quantship.source.checkpoint import Checkpoint, obtain
from quantship.store.store import Store
from quantship.tasks.base import OPTIONS, WITH_RETRIES, Build
from quantship.toolchains.llama_cpp import ensure_llama_cpp


@task(**WITH_RETRIES)
def plan(source: str, recipe: str, quants: list[str] | None, calibration: str | None) -> Request:
    return make_request(source, recipe, quants, calibration)


@task(**WITH_RETRIES)
def set_up(request: Request) -> Build:
    store = Store(home_folder())
    # The text first: a mistake in it should not wait for a compile.
    documents = gather_documents(store, request.recipe)
    llama = ensure_llama_cpp(request.recipe.llama_cpp)
    variants = request.variants.narrowed_to(llama.quant_types(), request.recipe)
    for skipped in variants.skipped:
        progress.note(f"{skipped.name} is skipped: {skipped.reason}")
    return Build(replace(request, variants=variants), store, llama, documents)


@task(**WITH_RETRIES)
def download(build: Build) -> Checkpoint:
    return obtain(build.store, build.request.source)


@task(**OPTIONS)
def corpus(build: Build, checkpoint: Checkpoint) -> Corpus:
    return render_corpus(build.store, build.llama, checkpoint, build.recipe, build.documents)
