"""Evidence for a finding: the place where two texts, or two lists of ids, first differ."""

import json
from collections.abc import Iterable, Sequence

_BEFORE, _AFTER, _IDS = 24, 48, 6


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def listed(names: Iterable[str], most: int = 4) -> str:
    items = list(names)
    if len(items) > most:
        return f"{', '.join(items[:most])} and {len(items) - most:,} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def shared_length(ours: Sequence[object], theirs: Sequence[object]) -> int:
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(ours), len(theirs)))


def text_difference(ours: str, theirs: str, whose: str) -> str:
    place = shared_length(ours, theirs)
    where = f"after {quoted(ours[max(0, place - _BEFORE) : place])}" if place else "at the start"
    found, wanted = (quoted(rest) if (rest := text[place : place + _AFTER]) else "nothing" for text in (ours, theirs))
    return f"{where} comes {found}, where {whose} has {wanted}"


def id_difference(ours: Sequence[int], theirs: Sequence[int]) -> str:
    place = shared_length(ours, theirs)
    if place == len(ours):
        return f"it ends after {place:,} of {len(theirs):,} tokens"
    found, wanted = (list(ids[place : place + _IDS]) for ids in (ours, theirs))
    return f"from token {place + 1:,} on it has {found}, where the source has {wanted}"
