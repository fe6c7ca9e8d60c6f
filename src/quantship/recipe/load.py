"""Reads a recipe, and reports each mistake with its file and line."""

import typing
from pathlib import Path

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from quantship.errors import InputError, did_you_mean
from quantship.locations import CONFIGS
from quantship.recipe.model import Recipe
from quantship.text_files import read_text

DEFAULT_RECIPE = "default"
KeyPath = tuple[str, ...]


def load_recipe(name_or_file: str = DEFAULT_RECIPE) -> Recipe:
    path = _find(name_or_file)
    text = read_text(path)
    try:
        lines = _key_lines(yaml.compose(text, yaml.SafeLoader), path)
        data = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or error
        raise InputError(f"{where}: not valid YAML: {problem}.", "Correct it; indent with spaces.") from error
    if data is None:
        raise InputError(f"The recipe {path} is empty.", "Write it, or leave --recipe out for the default one.")
    try:
        return Recipe.model_validate(data, context={"folder": path.parent})
    except ValidationError as error:
        problems = dict.fromkeys(_describe(details, path, lines) for details in error.errors())
        raise InputError("\n".join(problems), "Correct the recipe; docs/recipes.md lists every key.") from error


def _find(name_or_file: str) -> Path:
    built_in = {path.stem: path for path in sorted((CONFIGS / "recipes").glob("*.yaml"))}
    if name_or_file in built_in:
        return built_in[name_or_file]
    path = Path(name_or_file).expanduser().absolute()
    if not path.is_file():
        raise InputError(
            f"There is no recipe {name_or_file}.",
            f"{did_you_mean(name_or_file, built_in)}Give a YAML file, or one of: {', '.join(built_in)}.",
        )
    return path


def _key_lines(node: yaml.Node | None, path: Path, above: KeyPath = ()) -> dict[KeyPath, int]:
    """The line of every key. YAML would let the second of two equal keys win in silence."""
    lines: dict[KeyPath, int] = {}
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            here, line = (*above, str(key.value)), key.start_mark.line + 1
            if here in lines:
                raise InputError(
                    f"{path}, line {line}: {key.value} is already set on line {lines[here]}.", "Keep one of the two."
                )
            lines |= {here: line} | _key_lines(value, path, here)
    return lines


def _describe(details: ErrorDetails, path: Path, lines: dict[KeyPath, int]) -> str:
    key: KeyPath = tuple(map(str, details["loc"]))
    while key and key not in lines:
        key = key[:-1]
    where = f"{path}, line {lines[key]}" if key else str(path)
    name = ".".join(key) or "the recipe"
    if details["type"] == "extra_forbidden" and key:
        known = _keys_of(key[:-1])
        hint = did_you_mean(key[-1], known).strip() or f"The keys here are: {', '.join(known)}."
        return f"{where}: unknown key {name}. {hint}"
    if details["type"] == "model_type":
        return f"{where}: {name} must hold `key: value` lines."
    if details["type"] == "tuple_type":
        return f"{where}: {name} must be a list."
    if key == ("version",):
        return f"{where}: this quantship reads recipes of version 1. Upgrade it for later ones."
    return f"{where}: {name}: {details['msg'].removeprefix('Value error, ')}."


def _keys_of(section: KeyPath) -> list[str]:
    kind: typing.Any = Recipe
    for key in section:
        is_model = isinstance(kind, type) and issubclass(kind, BaseModel)
        kind = kind.model_fields[key].annotation if is_model else typing.get_args(kind)[1]
    return list(kind.model_fields)
