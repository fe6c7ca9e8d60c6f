"""A source as one poll sees it, and whether it is a whole checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass

from quantship.errors import InputError
from quantship.recipe.model import SourceSettings
from quantship.source.selection import VOCABULARIES, matching
from quantship.source.source import Source
from quantship.watch.watch_list import Entry


@dataclass(frozen=True)
class Sighting:
    key: str
    entry: Entry
    head: str
    source: str
    """As a release takes it."""
    content: Callable[[str, SourceSettings], str]
    """A digest of the files that a release of a head would use, but for the card. InputError where it is not whole."""
    name: str | None = None
    changed_at: float | None = None
    """Where that can be told without having seen it before."""
    is_known: bool = False
    """It was there before anybody watched, and needs no release until it changes."""


def deciding_files(source: Source) -> list[str]:
    """The tokenizer is often uploaded last."""
    if not matching(source.files, VOCABULARIES):
        raise InputError("It has no tokenizer.", "Save the tokenizer beside the weights.")
    return [name for name in source.files if name.lower() != "readme.md"]
