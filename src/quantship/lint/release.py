"""Lint as a release needs it: this machine's commands, before anything is downloaded."""

from collections.abc import Sequence

from quantship.gate.report import Finding
from quantship.lint.ask import ask
from quantship.lint.finding import by_severity, gather
from quantship.lint.own_format import combinations
from quantship.recipe.model import Recipe
from quantship.store.store import Store
from quantship.toolchains.vllm import Vllm
from quantship.variant.names import BASELINE, CHECKPOINT_VARIANTS


def lint_release(store: Store, vllm: Vllm, recipe: Recipe, variants: Sequence[str], target: str) -> list[Finding]:
    """Of `variants`, those that vLLM can serve count. The baseline counts only if it is among them."""
    served = [name for name in variants if name in (BASELINE, *CHECKPOINT_VARIANTS)]
    commands = list(combinations(recipe.serve.vllm, served, target))
    return [
        Finding(
            check=found.check,
            severity=found.severity,
            message=f"vLLM {vllm.version}: {found.message}"
            + (f" It stands in {' and '.join(map(str, found.places))}." if found.places else ""),
        )
        for found in by_severity(gather(commands, ask(store, vllm, commands), vllm.version))
    ]
