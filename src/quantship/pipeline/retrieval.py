"""The steps of a release that differ for an embedding model or a reranker: its recipe, variants and timing."""

from dataclasses import replace

from quantship.api.findings import Notes, not_run
from quantship.core.errors import InputError, UnsupportedError
from quantship.core.unexpected import to_quantship_error
from quantship.pipeline.outcome import Run
from quantship.recipe.gate import SpeedLimits
from quantship.recipe.model import Recipe
from quantship.recipe.variants import is_tuned_gguf, pinned_types
from quantship.registry import BASELINE_FORMAT, format_of
from quantship.serving.server import Server
from quantship.source.retrieval import task_of
from quantship.source.source import Source
from quantship.source.task import Retrieval
from quantship.stages.measuring import compute_needs
from quantship.stages.speed.benchmark import Benchmark
from quantship.stages.speed.limits import warn_of_load

MORE_DEFAULTS = ("Q8_0",)
"""Added to the default variants. These models are small, so most users take the most precise quant."""
NOT_COMPARED = not_run(
    ("ladder", "regression"), "Embedding models and rerankers are not compared across sizes or with earlier releases."
)
_LEAST_DEFAULT_BITS = 4


def fit_recipe(recipe: Recipe, model: Retrieval) -> Recipe:
    """Turn off the importance matrix and repairs: both are computed from next-token predictions."""
    if recipe.calibration.file or recipe.calibration.dataset:
        raise InputError(
            f"The calibration text would go unused, since {model.title} is quantized without an importance matrix.",
            "Leave it out. To test the variants on your own text, set evaluation.file in the recipe.",
        )
    imatrix = "none" if recipe.gguf.imatrix == "compute" else recipe.gguf.imatrix
    gguf, repair = recipe.gguf.model_copy(update={"imatrix": imatrix}), recipe.repair.model_copy(update={"tries": 0})
    return recipe.model_copy(update={"gguf": gguf, "repair": repair})


def find_obstacle(variant: str, model: Retrieval, recipe: Recipe, *, is_default: bool) -> UnsupportedError | None:
    kind = pinned_types().get(variant)
    if format_of(variant) is not BASELINE_FORMAT or is_tuned_gguf(variant):
        cause = f"{variant} is calibrated on next-token predictions, which {model.title} does not make."
    elif kind and kind.needs_imatrix and recipe.gguf.imatrix == "none":
        cause = f"{variant} needs an importance matrix, which quantship does not compute for {model.title}."
    elif kind and is_default and kind.bits < _LEAST_DEFAULT_BITS:
        cause = (
            f"Without an importance matrix, {model.title} loses much and saves little below 4 bits. "
            "Name the type with --quant to build it anyway."
        )
    else:
        return None
    return UnsupportedError(cause, "Choose a standard GGUF type, such as Q8_0 or Q4_K_M.")


def list_warnings(source: Source, recipe: Recipe) -> list[str]:
    task = task_of(source)
    if task == "generation":
        return []
    kind, figure = ("an embedding model", "cosine similarity") if task == "embedding" else ("a reranker", "its scores")
    notes = [f"{source.name} is {kind}: each file is gated by {figure} and ranking agreement with the source."]
    types = source.config.get("type_vocab_size")
    if task == "reranking" and isinstance(types, int) and types > 1 and not recipe.gate.retrieval.ignore_token_types:
        notes.append(
            "This reranker marks the passage with a second token type, which llama.cpp ignores. The gate will measure "
            "the loss, and will probably reject every file. To accept the loss, set "
            "gate.retrieval.ignore_token_types to true in the recipe."
        )
    return notes


def time_retrieval(run: Run, server: Server, benchmark: Benchmark, recipe: Recipe) -> Run:
    model = server.traits().retrieval
    assert run.report and model
    try:
        with server.in_use():
            rate, load = benchmark.time_texts(model.task, compute_needs(server, recipe.gate))
    except Exception as error:
        return replace(run, error=to_quantship_error(error))
    notes: Notes = [warn_of_load("The speed", run.target, load)] if load else []
    if recipe.benchmark.limits_on(run.target) != SpeedLimits():
        notes += not_run(["speed"], "The recipe's speed limits are in tokens a second, and apply to language models.")
    return replace(run, report=run.report.adding(notes, metrics=(*run.report.metrics, rate)))
