"""How fast a server has been, and how long a silence that explains. Every estimate errs on the slow side."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

STALL_FLOOR_SECONDS = 20.0
_MARGIN = 3
# A token is taken to cost once more for each so many before it.
_DOUBLING_TOKENS = 4096
_CHARACTERS_PER_TOKEN = 3
_TOKENS_WITHOUT_A_LIMIT = 16384


@dataclass(frozen=True)
class Work:
    """What a server may do for one request before it has anything to show."""

    prompt_tokens: int
    output_tokens: int
    depth_tokens: int


class Pace:
    def __init__(self) -> None:
        self._seconds = 0.0
        self._tokens = 0
        self._quickest_prefill_s = math.inf

    def learn(self, prompt_tokens: int, first_piece_s: float, tokens: int, seconds: float) -> None:
        self._seconds += seconds
        self._tokens += max(tokens, 1)
        self._quickest_prefill_s = min(self._quickest_prefill_s, first_piece_s / max(prompt_tokens, 1))

    def patience_s(self, open_work: Sequence[Work]) -> float | None:
        """None until a request has ended. The server may take the requests one after another."""
        if not self._tokens:
            return None
        # With the wait for the first token in it: some servers write the whole answer first, and then stream it.
        decode_s = self._seconds / self._tokens
        # A prompt from the cache looks quick, so no prefill is trusted to be more than twice as fast as decoding.
        prefill_s = max(self._quickest_prefill_s, decode_s / 2)
        explained = sum(
            (work.prompt_tokens * prefill_s + work.output_tokens * decode_s)
            * (1 + work.depth_tokens / _DOUBLING_TOKENS)
            for work in open_work
        )
        return STALL_FLOOR_SECONDS + _MARGIN * explained


def prompt_tokens_of(request: dict[str, Any]) -> int:
    """A generous guess."""
    prompt = request.get("prompt")
    if isinstance(prompt, list) and all(isinstance(token, int) for token in prompt):
        return len(prompt)
    text = json.dumps([prompt, request.get("messages"), request.get("tools")], ensure_ascii=False)
    return len(text.encode(errors="replace")) // _CHARACTERS_PER_TOKEN


def max_tokens_of(request: dict[str, Any]) -> int:
    limit = request.get("max_tokens") or request.get("max_completion_tokens")
    return limit if isinstance(limit, int) and limit > 0 else _TOKENS_WITHOUT_A_LIMIT
