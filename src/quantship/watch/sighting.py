"""A source as one poll sees it, and whether it is a whole checkpoint."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from quantship.errors import InputError
from quantship.recipe.model import SourceSettings
from quantship.source.selection import matching
from quantship.source.source import Source
from quantship.watch.watch_list import Entry

_SHARD = re.compile(r".*-\d+-of-(\d+)\.\w+")
_VOCABULARIES = ("tokenizer.json", "*.model", "*.tiktoken", "tekken.json", "vocab.*", "*vocab*.txt")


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
    """An index is often uploaded after its shards, and the tokenizer last."""
    unlisted = () if matching(source.files, ["*.index.json"]) else source.weights
    counts = Counter(int(match[1]) for name in unlisted if (match := _SHARD.fullmatch(name)))
    for wanted, found in counts.items():
        if found < wanted:
            raise InputError(f"It has {found} of {wanted} shards.", "Finish the upload.")
    if not matching(source.files, _VOCABULARIES):
        raise InputError("It has no tokenizer.", "Save the tokenizer beside the weights.")
    return [name for name in source.files if name.lower() != "readme.md"]
