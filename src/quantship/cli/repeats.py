"""Finds messages that differ only in their variant's name and figures, and merges them into one."""

import re
from collections.abc import Mapping

_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")
_NUMBER = r"[-+]?\d+(?:[.,]\d+)*"


def _split_at_values(text: str, variant: str) -> list[str]:
    """Split the text so that every second part is the variant's name or a number."""
    return re.split(rf"(?<!\w)({re.escape(variant)}|{_NUMBER})(?!\w)", text)


def find_wording(message: str, variant: str) -> tuple[str, ...]:
    """Return the first sentence without its values. Messages with the same wording can be merged."""
    return tuple(_split_at_values(_SENTENCE_END.split(message)[0], variant)[::2])


def merge_messages(messages: Mapping[str, str]) -> str:
    """Merge the messages of several variants. Values that differ are listed in the variants' order, as 0.3/0.5."""
    if len(set(messages.values())) == 1:
        return next(iter(messages.values()))
    by_variant = [
        [_split_at_values(sentence, variant) for sentence in _SENTENCE_END.split(message)]
        for variant, message in messages.items()
    ]
    merged = [
        "".join(parts[0] if len(set(parts)) == 1 else "/".join(parts) for parts in zip(*sentences, strict=True))
        for sentences in zip(*by_variant, strict=False)
        if len({tuple(sentence[::2]) for sentence in sentences}) == 1
    ]
    if len(merged) < max(map(len, by_variant)):
        merged.append("The report has each file's details.")
    return " ".join(merged)
