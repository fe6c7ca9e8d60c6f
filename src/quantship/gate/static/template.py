"""Whether a GGUF has the source's chat templates. Whether other text renders alike is for the engine to show."""

import re
from collections.abc import Iterator, Mapping
from itertools import zip_longest

from quantship.gate.report import Finding
from quantship.gate.static.wording import grouped

CHECK = "chat_template"
_QUOTED_CHARACTERS = 40


def compare(ours: Mapping[str, str], theirs: Mapping[str, str]) -> Iterator[Finding]:
    ours = {name: text for name, text in ours.items() if text.strip()}
    # The converter makes a key of each name.
    theirs = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in theirs.items() if text.strip()}
    next_step = "Without it an engine guesses the format of a conversation. Convert the source again."
    yield from grouped(CHECK, "It lacks a chat template of the source", sorted(theirs.keys() - ours.keys()), next_step)
    added = sorted(ours.keys() - theirs.keys())
    yield from grouped(CHECK, "It has a chat template that the source lacks", added, severity="info")
    changed = [_change(name, ours[name], text) for name, text in theirs.items() if ours.get(name, text) != text]
    yield from grouped(CHECK, "The text of a chat template is not the source's", changed, severity="info")


def _change(name: str, ours: str, theirs: str) -> str:
    pairs = enumerate(zip_longest(ours, theirs))
    start = next(index for index, (here, there) in pairs if here != there)
    here, there = (text[start : start + _QUOTED_CHARACTERS] for text in (ours, theirs))
    return f"{name} has {here!r} at character {start:,} (source: {there!r})"
