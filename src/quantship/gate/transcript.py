"""What a model was asked and what it said. Saved, these are lines that `quantship check --transcripts` reads."""

from collections.abc import Iterable
from typing import Any

from quantship.frozen import Frozen


class Answer(Frozen):
    probe: str
    sample: int = 0
    """0 is asked as the probe says. Any other is the seed of a draw with the model's own sampling settings."""
    prompt: str
    text: str
    reasoning: str = ""
    tokens: int | None
    finish_reason: str | None
    error: str | None = None
    is_chat: bool = True
    token_ids: tuple[int, ...] = ()


class Session(Frozen):
    probe: str
    sample: int = 0
    thinking: str
    messages: tuple[dict[str, Any], ...]
    tools: tuple[dict[str, Any], ...] | None = None
    error: str | None = None


def as_lines(transcripts: Iterable[Answer | Session]) -> bytes:
    return "".join(f"{transcript.model_dump_json()}\n" for transcript in transcripts).encode()
