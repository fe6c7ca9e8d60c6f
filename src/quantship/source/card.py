"""What a source's model card says that holds for its quants too."""

import re
from typing import Any

import yaml

from quantship.frozen import Frozen
from quantship.source.checkpoint import Checkpoint
from quantship.source.gguf import CARD
from quantship.source.selection import matching
from quantship.yaml_files import MOST_YAML_BYTES, require_modest

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)", re.DOTALL)
_MOST_WORDS = 300


class SourceCard(Frozen):
    license: str | None = None
    license_name: str | None = None
    license_link: str | None = None
    pipeline_tag: str | None = None
    language: tuple[str, ...] = ()


def read_card(checkpoint: Checkpoint) -> SourceCard:
    if checkpoint.source.is_gguf:
        return SourceCard(**checkpoint.source.config[CARD])
    if not (names := matching(checkpoint.sha256, ["readme.md"])):
        return SourceCard()
    with checkpoint.path(names[0]).open(encoding="utf-8-sig", errors="replace") as file:
        return parse_card(file.read(MOST_YAML_BYTES))


def parse_card(text: str) -> SourceCard:
    """A card that cannot be read says nothing."""
    match = _FRONT_MATTER.match(text[:MOST_YAML_BYTES].replace("\r\n", "\n"))
    try:
        require_modest(front := match[1] if match else "")
        # Every value stays text: `no` is Norwegian.
        metadata = yaml.load(front, yaml.BaseLoader)
    except yaml.YAMLError:
        metadata = None
    if not isinstance(metadata, dict):
        return SourceCard()
    single = ("license", "license_name", "license_link", "pipeline_tag")
    return SourceCard(
        **{key: next(iter(_words(metadata.get(key))), None) for key in single},
        language=_words(metadata.get("language")),
    )


def _words(value: Any) -> tuple[str, ...]:
    items = value[:_MOST_WORDS] if isinstance(value, list) else [value]
    return tuple(item for item in items if isinstance(item, str) and item not in ("", "null", "~"))
