"""Pydantic field types shared by the recipe's sections: how each is parsed, and how it is published."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

from pydantic import (
    AfterValidator,
    BeforeValidator,
    JsonValue,
    SerializationInfo,
    ValidationInfo,
    WrapSerializer,
)

from quantship.core.errors import did_you_mean
from quantship.core.machine import known_targets
from quantship.core.process import without_credentials

ANY_WORD = object()
"""An `Annotated` marker for text fields that accept an unquoted `on`, `no` or `null` as a string.

Other text fields refuse such words unless they are quoted: `waiver: false` must not become the waiver "false".
"""
LOCAL_BASE = "base"
"""Published files use this in place of the name of a base model's folder."""
# Matches the directory part of a path, whether alone or inside an option such as -DX=/a/b or -I/a/b.
_FOLDERS = re.compile(r"(?:^|(?<=[\s=;])|(?<=-[IL]))(?:file:|~)?/[^=;]*/(?=[^/])")
_FOLDERS_IN_JSON = re.compile(r'(?<=")~?/[^"]*/(?=[^/"])')
_SPACE_IN_TUNED_NAME = re.compile(r"(?<=[:@<=+]) +|(?<! ) +(?=[:@<=+])|(?<=\d) +(?=([kmgt]i?b|bpw)\b)", re.IGNORECASE)
_SECRET = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|(API|ACCESS)_KEY)$", re.IGNORECASE)


def resolve_from_recipe_folder(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return (folder / path.expanduser()).absolute()


def public_text(text: str) -> str:
    """Remove local folders and credentials from a text."""
    return (_FOLDERS_IN_JSON if text.startswith("{") else _FOLDERS).sub("", without_credentials(text))


def upper(value: object) -> object:
    return value.upper() if isinstance(value, str) else value


def lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def parse_switch(on: str) -> BeforeValidator:
    """Return a validator for a key whose value is a keyword (the argument `on`), `none` or a path.

    YAML reads yes, no and an empty value as a bool or None. True becomes the keyword, and the others `none`.
    """

    def parse(value: object) -> object:
        if value is None or isinstance(value, bool):
            return on if value else "none"
        return lower(value) if lower(value) in (on, "none") else value

    return BeforeValidator(parse)


def parse_percent(value: object) -> object:
    match = re.fullmatch(r" *(\d+(?:\.\d+)?) *% *", value) if isinstance(value, str) else None
    return float(match[1]) / 100 if match else value


def as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _serialize_private(value: object, _handler: object, info: SerializationInfo) -> str:
    if not (info.context or {}).get("public"):
        return str(value)
    return value.name if isinstance(value, Path) else public_text(str(value))


def _serialize_options(value: dict[str, JsonValue], _handler: object, info: SerializationInfo) -> JsonValue:
    is_public = (info.context or {}).get("public")
    return dict(json.loads(public_text(json.dumps(value)))) if is_public else value


def split_names(value: object) -> object:
    names = as_list(value)
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        return [part for name in names for part in name.replace(",", " ").split()]
    return value


def _split_variants(value: object) -> object:
    """Split variant names, allowing spaces in a tuned name. YAML reads `tuned: Q4_K_M` as a mapping."""

    def as_text(name: object) -> object:
        if isinstance(name, dict) and [str(key).lower() for key in name] == ["tuned"]:
            name = f"tuned:{next(iter(name.values()))}"
        return _SPACE_IN_TUNED_NAME.sub("", name) if isinstance(name, str) else name

    if isinstance(value, list | tuple):
        return split_names([as_text(name) for name in value])
    return split_names(as_text(value))


def _resolve_if_relative(name: str, info: ValidationInfo) -> str:
    return str(resolve_from_recipe_folder(Path(name), info)) if name.startswith((".", "~")) else name


def _resolve_if_folder(name: str, info: ValidationInfo) -> str:
    if not name.strip():
        raise ValueError("give a Hub repo as owner/name, or a folder")
    path = os.path.normpath((info.context or {}).get("folder", Path.cwd()) / os.path.expanduser(name))  # noqa: PTH111
    is_folder = name.startswith((".", "~", "/")) or os.path.isdir(path)  # noqa: PTH112
    return str(Path(path).absolute()) if is_folder else name


def _serialize_base(value: str, _handler: object, info: SerializationInfo) -> str:
    if not (info.context or {}).get("public"):
        return value
    return f"./{LOCAL_BASE}" if Path(value).is_absolute() else without_credentials(value)


def _as_word(value: object) -> object:
    """Convert a number, a boolean or a mapping to the JSON text that a command line takes."""
    return json.dumps(value) if isinstance(value, int | float | dict) else value


def reject_secret_name(name: str) -> str:
    if _SECRET.search(name):
        raise ValueError("a recipe is published with its release, so set secrets in the environment instead")
    return name


def require_one_of(noun: str, name: str, known: Collection[str]) -> str:
    if name not in known:
        raise ValueError(f"there is no {noun} {name}. {did_you_mean(name, known)}The {noun}s are: {', '.join(known)}")
    return name


def _check_target(name: str) -> str:
    return require_one_of("target", name.lower().replace("_", "-"), known_targets())


Private = WrapSerializer(_serialize_private, when_used="json")
LocalPath = Annotated[Path, AfterValidator(resolve_from_recipe_folder), Private]
Strings = Annotated[tuple[Annotated[str, Private], ...], BeforeValidator(as_list)]
NameOrPath = Annotated[str, AfterValidator(_resolve_if_relative), Private]
"""A name, or a path relative to the recipe's folder if it starts with . or ~."""
BaseModelName = Annotated[str, AfterValidator(_resolve_if_folder), WrapSerializer(_serialize_base, when_used="json")]
"""A Hub repo, or a folder relative to the recipe's folder."""
NamesOrPaths = Annotated[tuple[NameOrPath, ...], BeforeValidator(as_list)]
Names = Annotated[tuple[str, ...], BeforeValidator(split_names)]
VariantNames = Annotated[tuple[str, ...], BeforeValidator(_split_variants)]
TargetName = Annotated[str, AfterValidator(_check_target)]
TargetNames = Annotated[tuple[TargetName, ...], BeforeValidator(split_names)]
Word = Annotated[str, BeforeValidator(_as_word), Private, ANY_WORD]
Options = Annotated[dict[str, JsonValue], WrapSerializer(_serialize_options, when_used="json")]
Environment = dict[Annotated[str, AfterValidator(reject_secret_name)], Word]
