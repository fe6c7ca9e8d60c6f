"""What a check of a model's output finds."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["garbage", "flood", "empty", "leak", "runaway", "loop", "repeat", "reasoning", "tool_loop", "tool_call"]

_QUOTE_CHARACTERS = 200


@dataclass(frozen=True)
class Symptom:
    kind: Kind
    description: str
    """A noun phrase, such as "a soup of scripts"."""
    quote: str
    """The evidence."""


def excerpt(text: str, start: int = 0) -> str:
    """A quote that can be saved as UTF-8, which half a surrogate pair cannot."""
    start = max(start, 0)
    return text[start : start + _QUOTE_CHARACTERS].encode(errors="replace").decode()
