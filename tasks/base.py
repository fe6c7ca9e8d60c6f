"""What all tasks share."""

from typing import Any

from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State

from quantship.corpus.documents import Part
from quantship.corpus.text import Documents
from quantship.errors import ServiceError
from quantship.plan.request import Request
from quantship.recipe.model import Recipe
from quantship.store.store import Store
from quantship.toolchains.llama_cpp import LlamaCpp

# Prefect's cache neither spans runs nor checks that files exist; the step store does both.
OPTIONS: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}


def _is_transient(_task: object, _run: object, state: State[Any]) -> bool:
    return isinstance(state.data, ServiceError)


WITH_RETRIES: dict[str, Any] = OPTIONS | {
    "retries": 2,
    "retry_delay_seconds": [2, 10],
    "retry_condition_fn": _is_transient,
}


class Build:
    """What every step of one release needs. No dataclass, since Prefect would walk through one for futures."""

    def __init__(self, request: Request, store: Store, llama: LlamaCpp, documents: dict[Part, Documents]) -> None:
        self.request = request
        self.store = store
        self.llama = llama
        self.documents = documents

    @property
    def recipe(self) -> Recipe:
        return self.request.recipe
