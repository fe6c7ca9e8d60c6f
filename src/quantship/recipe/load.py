"""Reads a recipe, reports each mistake with its file and line, and writes its JSON Schema for editors.

Each YAML scalar is read as the type that its key expects, not as the type that it looks like.
"""

import json
import re
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AliasChoices, BaseModel, JsonValue, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ErrorDetails
from yaml.constructor import SafeConstructor

from quantship.core.errors import InputError, did_you_mean
from quantship.core.files import CONFIGS
from quantship.core.text_files import MAX_YAML_BYTES, RefusedYamlError, check_yaml_limits, read_text
from quantship.recipe.evals import accept_bare_tasks
from quantship.recipe.fields import ANY_WORD, lower, upper
from quantship.recipe.model import Recipe
from quantship.recipe.variants import (
    BASELINE,
    CHECKPOINT_VARIANTS,
    NVFP4_GGUF,
    canonical_name,
    is_tuned_gguf,
    is_tuned_nvfp4,
    pinned_types,
)

DEFAULT_RECIPE = "default"
KeyPath = tuple[str, ...]
"""The keys that lead to a value. A list item's key is its position."""
Problem = tuple[KeyPath, str]
SCHEMA_NAME = "quantship-recipe.schema.json"
_STR, _INT, _FLOAT, _BOOL, _NULL, _MERGE = (
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "merge")
)
_OCTAL = re.compile(r"[-+]?0[0-9_]+")
_EXPONENT = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+")
_THOUSANDS = re.compile(r"\D?\d{1,3},\d{3}(\.\d+)?")
_JSON_WORDS = ("true", "false", "null", "~", "")
_KEY = Annotated[str, ANY_WORD]


class _AnyText:
    """Marks a document whose scalars are all read as text, except null, true and false."""


@dataclass(frozen=True)
class Document:
    """A parsed YAML file, with the line of every key."""

    path: Path
    text: str
    data: Any
    lines: dict[KeyPath, int]

    @property
    def as_typed(self) -> Any:
        """The data, with numbers and dates kept as the strings that the user typed."""
        return _construct(yaml.compose(self.text, yaml.SafeLoader), _AnyText)

    def nearest(self, key: Iterable[object]) -> KeyPath:
        """Return the longest prefix of `key` that the file contains."""
        written = tuple(map(str, key))
        while written and written not in self.lines:
            written = written[:-1]
        return written

    def where(self, key: KeyPath) -> str:
        return f"{self.path}, line {self.lines[key]}" if key else str(self.path)


def load_recipe(name_or_file: str = DEFAULT_RECIPE) -> Recipe:
    document = read_document(name_or_file)
    recipe, problems = check_recipe(document)
    if recipe is None or problems:
        lines = (f"{document.where(key)}: {text}" for key, text in problems)
        raise InputError("\n".join(lines), "Correct the recipe; docs/recipes.md lists every key.")
    return recipe


def check_recipe(document: Document) -> tuple[Recipe | None, list[Problem]]:
    try:
        recipe = Recipe.model_validate(document.data, context={"folder": document.path.parent})
    except ValidationError as error:
        return None, describe_problems(error, Recipe, document)
    return recipe, list(_check_served_variants(recipe, document))


def read_document(name_or_file: str) -> Document:
    document = read_yaml(_find_recipe(name_or_file), Recipe)
    if document.data is None:
        raise InputError(
            f"The recipe {document.path} is empty.", "Add some keys, or leave out --recipe to use the default."
        )
    return document


def read_yaml(path: Path, model: type[BaseModel] | None = None) -> Document:
    """Parse a YAML file, reading each value as the type that `model` declares for it. Nothing is validated."""
    text = read_text(path, MAX_YAML_BYTES)
    try:
        check_yaml_limits(text)
        root = yaml.compose(text, yaml.SafeLoader)
        lines = _key_lines(root, path)
        data = _construct(root, model)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or error
        if isinstance(error, RefusedYamlError):
            raise InputError(f"{where}: {problem}.", str(error.note)) from error
        next_step = "Correct the YAML; indent with spaces."
        if mark and (space := text.find("\xa0", 0, mark.index + 1)) >= 0:
            line = text.count("\n", 0, space) + 1
            next_step = f"Line {line} has a no-break space, as in text copied from a web page; type a plain space."
        raise InputError(f"{where}: not valid YAML: {problem}.", next_step) from error
    return Document(path, text, data, lines)


def describe_problems(error: ValidationError, model: type[BaseModel], document: Document) -> list[Problem]:
    errors = error.errors()
    # pydantic also reports a list as too short when its items are wrong.
    parents = {details["loc"][:length] for details in errors for length in range(len(details["loc"]))}
    errors = [details for details in errors if details["type"] != "too_short" or details["loc"] not in parents]
    return list(dict.fromkeys(_describe_problem(details, model, document) for details in errors))


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted((CONFIGS / "recipes").glob("*.yaml"))}


def _find_recipe(name_or_file: str) -> Path:
    built_in = built_in_recipes()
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
    """Map every key to its line number. Refuse duplicate keys, since YAML would silently keep only the last."""
    lines: dict[KeyPath, int] = {}
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            here, line = (*above, str(key.value)), key.start_mark.line + 1
            if here in lines:
                raise InputError(
                    f"{path}, line {line}: {key.value} is already set on line {lines[here]}.",
                    "Remove one of the duplicate keys.",
                )
            lines |= {here: line} | _key_lines(value, path, here)
    elif isinstance(node, yaml.SequenceNode):
        for position, item in enumerate(node.value):
            here = (*above, str(position))
            lines |= {here: item.start_mark.line + 1} | _key_lines(item, path, here)
    return lines


def _construct(root: yaml.Node | None, annotation: type | None) -> Any:
    return SafeConstructor().construct_document(_retype(root, annotation)) if root else None


def _retype(node: yaml.Node, annotation: Any, *, is_item: bool = False) -> yaml.Node:
    """Return a copy of a YAML node with its scalars tagged as `annotation` expects.

    The original is not modified, since YAML anchors share nodes.
    """
    kinds = list(_unwrap_union(annotation))
    if isinstance(node, yaml.SequenceNode):
        item_type = _item_type(kinds)
        if str in _unwrap_union(item_type):
            _refuse_split_numbers(node)
        items = [_retype(item, item_type, is_item=True) for item in node.value]
        return yaml.SequenceNode(node.tag, items, node.start_mark, node.end_mark)
    if isinstance(node, yaml.MappingNode):
        pairs = []
        for key, value in node.value:
            if key.tag == _MERGE:
                merged = list[annotation] if isinstance(value, yaml.SequenceNode) else annotation
                pairs.append((key, _retype(value, merged)))
            else:
                pairs.append((_retype(key, _KEY), _retype(value, _value_type(kinds, key.value))))
        return yaml.MappingNode(node.tag, pairs, node.start_mark, node.end_mark)
    assert isinstance(node, yaml.ScalarNode)
    if node.style or annotation is None:
        return node
    tag, value = _retag_scalar(node.tag, node.value, kinds, is_item)
    return yaml.ScalarNode(tag, value, node.start_mark, node.end_mark)


def _refuse_split_numbers(node: yaml.SequenceNode) -> None:
    """Refuse `[1,000]`, which YAML reads as two items. `[128,256]` passes, unless other commas have a space."""
    pairs = list(pairwise(node.value))
    tight = [(first, second) for first, second in pairs if second.start_mark.index - first.end_mark.index == 1]
    for first, second in tight:
        number = f"{first.value},{second.value}"
        if not _THOUSANDS.fullmatch(number) or first.style or second.style:
            continue
        if second.value.startswith("0") or len(tight) < len(pairs):
            problem = f"the comma in {number} splits it into two items of the list"
            next_step = "Put the number in quotes, or a space after the comma."
            raise RefusedYamlError(problem=problem, problem_mark=first.start_mark, note=next_step)


def _retag_scalar(tag: str, text: str, kinds: list[Any], is_item: bool) -> tuple[str, str]:
    """Return the tag and the text of an unquoted scalar, so that `8.10` stays text wherever text is expected."""
    is_list = any(typing.get_origin(kind) in (list, tuple) for kind in kinds)
    if is_list:  # a single value is accepted in place of a list
        kinds = [*kinds, *_unwrap_union(_item_type(kinds))]
    is_json = Any in kinds
    if tag in (_BOOL, _NULL):
        if is_json or _AnyText in kinds:
            # In `enum: [on, off]` the items are strings, but in `enable_thinking: no` the value is a boolean.
            is_word = (is_item or not is_json) and text.lower() not in _JSON_WORDS
        else:
            is_unset = tag == _NULL and (not text or is_list or types.NoneType in kinds)
            is_word = _takes_text(kinds) and (is_item or ANY_WORD in kinds) and not is_unset
        return (_STR if is_word else tag), text
    if tag.endswith((":value", ":merge")) or _takes_text(kinds):
        return _STR, text
    if tag == _STR and _EXPONENT.fullmatch(text):  # YAML 1.1 reads 1e6 as a string; it requires 1.0e+6
        return _FLOAT, text
    if is_json and (tag.endswith(":timestamp") or _OCTAL.fullmatch(text) or (tag in (_INT, _FLOAT) and ":" in text)):
        return _STR, text
    if _OCTAL.fullmatch(text):
        return _INT, str(int(text.replace("_", "")))
    return tag, text


def _takes_text(kinds: list[Any]) -> bool:
    """Return whether any of the types accepts a string. Models count, since a watch list entry may be a bare name."""
    return any(kind in (str, Path, _AnyText) or _is_model(kind) for kind in kinds)


def _unwrap_union(annotation: Any) -> Iterator[Any]:
    """Yield the member types of a union, unwrapping `Annotated`. Also yield ANY_WORD if a member is marked with it."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        yield from _unwrap_union(arguments[0])
        yield from (mark for mark in arguments[1:] if mark is ANY_WORD)
    elif origin in (typing.Union, types.UnionType):
        for argument in arguments:
            yield from _unwrap_union(argument)
    elif annotation is JsonValue:
        yield Any
    elif origin is Literal:
        yield type(arguments[0])
    elif annotation is not None:
        yield annotation


def _item_type(kinds: list[Any]) -> Any:
    """Return the list's item type. None if no list is expected; pydantic then reports the mistake."""
    for kind in kinds:
        if kind in (Any, _AnyText):
            return kind
        if typing.get_origin(kind) in (list, tuple):
            return typing.get_args(kind)[0]
    return None


def _value_type(kinds: list[Any], key: object) -> Any:
    for kind in kinds:
        if kind in (Any, _AnyText):
            return kind
        if typing.get_origin(kind) is dict:
            return typing.get_args(kind)[1]
        if _is_model(kind):
            return _field_type(kind, key)
    # A mapping among the flags is passed on as JSON, as in `args: [--hf-overrides, {rope_theta: 1e6}]`.
    return Any if ANY_WORD in kinds else None


def _field_type(model: type[BaseModel], key: object) -> Any:
    for name, field in model.model_fields.items():
        aliases = field.validation_alias.choices if isinstance(field.validation_alias, AliasChoices) else ()
        if key == name or key in aliases:
            return field.rebuild_annotation()
    return None


def _is_model(kind: Any) -> bool:
    return not typing.get_origin(kind) and isinstance(kind, type) and issubclass(kind, BaseModel)


def _check_served_variants(recipe: Recipe, document: Document) -> Iterator[Problem]:
    """Report `variants` entries in speculative modes and overrides that the engine can never serve.

    A variant that is only missing from the recipe's own `variants` is fine, since --quant can add it.
    """

    def check(section: str, known: list[str], is_tuned: Callable[[str], bool]) -> Iterator[Problem]:
        serving = getattr(recipe.serve, section)
        parts = {("speculative", name): mode for name, mode in serving.speculative.items()}
        parts |= {("overrides", str(position)): override for position, override in enumerate(serving.overrides)}
        for place, part in parts.items():
            key = document.nearest(("serve", section, *place, "variants"))
            for name in part.variants:
                if canonical_name(name) not in known and not is_tuned(canonical_name(name)):
                    hint = did_you_mean(name, known).strip() or f"Its variants are: {', '.join(known)}."
                    yield key, f"{key_name(key)}: {name} is not a variant that {section} serves. {hint}"

    yield from check("vllm", [BASELINE, *CHECKPOINT_VARIANTS], is_tuned_nvfp4)
    if not recipe.llama_cpp.is_fork:
        yield from check("llama_cpp", [BASELINE, NVFP4_GGUF, *pinned_types()], is_tuned_gguf)


def key_name(key: KeyPath) -> str:
    return "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in key).lstrip(".") or "the recipe"


def _describe_problem(details: ErrorDetails, model: type[BaseModel], document: Document) -> Problem:
    key = document.nearest(details["loc"])
    name, kind = key_name(key), details["type"]
    if kind == "extra_forbidden" and len(key) == len(details["loc"]):
        known = _keys_of(model, key[:-1])
        hint = did_you_mean(key[-1], known).strip() or f"The keys here are: {', '.join(known)}."
        return key, f"unknown key {name}. {hint}"
    if kind == "extra_forbidden":  # the key came from a YAML merge (<<), so it has no line here
        return key, f"{name} is given the unknown key {details['loc'][-1]}."
    if kind == "missing":
        return key, f"{name} needs the key {details['loc'][-1]}."
    if kind in ("model_type", "dict_type"):
        return key, f"{name} must hold `key: value` lines."
    if kind in ("tuple_type", "list_type"):
        return key, f"{name} must be a list."
    if kind == "string_type" and details["input"] is None:
        return key, f"{name} has no value. Give one, or leave the key out."
    if kind == "string_type":
        return key, f"{name} must be text. Put it in quotes."
    if key == ("version",) and details["input"] == "1":
        return key, "version is a number. Write it without quotes."
    if key == ("version",):
        noun = "recipes" if model is Recipe else "files"
        return key, f"this quantship reads {noun} of version 1. Upgrade quantship for later versions."
    return key, f"{name}: {details['msg'].removeprefix('Value error, ')}."


def _keys_of(model: type[BaseModel], section: KeyPath) -> list[str]:
    kinds: list[Any] = [model]
    for key in section:
        kinds = list(_unwrap_union(_item_type(kinds) or _value_type(kinds, key)))
    return list(next(filter(_is_model, kinds)).model_fields)


def recipe_schema() -> str:
    return json.dumps(Recipe.model_json_schema(schema_generator=_LenientSchema), indent=2) + "\n"


class _LenientSchema(GenerateJsonSchema):
    """Generates a schema that accepts everything that the validators normalize, not only canonical values."""

    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        """Allow the looser input forms: any case, one string for a list, a size with its unit."""
        strict = super().function_before_schema(schema)
        if "enum" in strict and schema["function"]["function"] in (lower, upper):
            cases = (case(word) for word in strict["enum"] for case in (str.lower, str.upper, str.capitalize))
            return strict | {"enum": list(dict.fromkeys((*strict["enum"], *cases)))}
        if schema["function"]["function"] is accept_bare_tasks:
            return {"anyOf": [strict, {"type": ["string", "boolean", "array"]}]}
        if "$ref" in strict or "properties" in strict:
            return strict
        return {"anyOf": [strict, {"type": ["string", "number", "boolean", "array", "object"]}]}

    def model_schema(self, schema: Any) -> dict[str, Any]:
        """Allow a null section, as when all its lines are commented out, and add the aliases of its keys."""
        section = super().model_schema(schema)
        for name, field in schema["cls"].model_fields.items():
            spellings = getattr(field.validation_alias, "choices", ())
            section["properties"] |= dict.fromkeys(spellings, section["properties"].get(name, {}))
        return section | {"type": ["object", "null"]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
