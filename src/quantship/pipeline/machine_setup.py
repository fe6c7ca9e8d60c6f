"""Checks this machine's driver and compilers against the tools that a release needs, before anything is downloaded."""

from collections.abc import Collection

from quantship.api.engines import Engine
from quantship.api.formats import Format
from quantship.core.errors import Problems
from quantship.core.machine import this_machine
from quantship.recipe.model import Recipe
from quantship.registry import BASELINE_FORMAT, FORMATS, format_of


def require_setup(recipe: Recipe, to_build: Collection[str], engines: Collection[Engine]) -> None:
    """Raise one InputError that lists every driver or compiler problem of the formats and engines in use."""
    machine, problems = this_machine(), Problems()
    needed = [format_of(name) for name in to_build]
    if any(engine.loads(BASELINE_FORMAT) for engine in engines):
        needed.append(BASELINE_FORMAT)
    tools: list[Format | Engine] = [*(format for format in FORMATS if format in needed), *engines]
    for tool in tools:
        with problems.collect():
            tool.require_setup(recipe, machine)
    problems.raise_any()
