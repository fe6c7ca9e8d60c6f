"""Detects a stalled server, by comparing the time since its last token with the speed that it has shown so far."""

import json
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx

from quantship.serving.exchange import Answer

STALL_FLOOR_SECONDS = 20.0
_MARGIN = 3
# A token is assumed to take twice as long at this depth of context.
_DOUBLING_TOKENS = 4096
_CHARACTERS_PER_TOKEN = 3
_DEFAULT_MAX_TOKENS = 16384
_HEALTH_SECONDS = 3
_SLOTS_SECONDS = 2
# A longer gap between two checks means that this process was not running: the machine slept, or was swapping.
_LONGEST_GAP_SECONDS = 1
# Even a server that reports every token may hold back a few: a speculative draft, or a multi-token character.
_UNSEEN_TOKENS = 32
# Streamed chunks may be smaller than tokens, so exceeding twice max_tokens only starts a timer.
_PIECES_PER_TOKEN = 2
_FLOOD_PIECES_PER_TOKEN, _FLOOD_PIECES = 16, 20_000
_SHARED_SERVER_FACTOR = 10


@dataclass(frozen=True)
class Work:
    """The tokens that a server may process for one request before it sends anything."""

    prompt_tokens: int
    output_tokens: int
    depth_tokens: int


class Pace:
    """The server's prefill and decode speed, learned from finished requests."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._tokens = 0
        self._quickest_prefill_s = math.inf

    def learn(self, prompt_tokens: int, first_piece_s: float, tokens: int, seconds: float) -> None:
        self._seconds += seconds
        self._tokens += max(tokens, 1)
        self._quickest_prefill_s = min(self._quickest_prefill_s, first_piece_s / max(prompt_tokens, 1))

    def patience_s(self, open_work: Sequence[Work]) -> float | None:
        """Return the longest time without output that the open requests could need if they ran one by one.

        Return None until a request has finished, since the server's speed is not known before.
        """
        if not self._tokens:
            return None
        # Includes the time to first token: some servers write the whole answer first, and then stream it.
        decode_s = self._seconds / self._tokens
        # A cached prompt makes prefill look fast, so assume that prefill is at most twice as fast as decoding.
        prefill_s = max(self._quickest_prefill_s, decode_s / 2)
        explained = sum(
            (work.prompt_tokens * prefill_s + work.output_tokens * decode_s)
            * (1 + work.depth_tokens / _DOUBLING_TOKENS)
            for work in open_work
        )
        return STALL_FLOOR_SECONDS + _MARGIN * explained


def _estimate_prompt_tokens(request: dict[str, Any]) -> int:
    """Estimate a request's prompt tokens, erring on the high side."""
    prompt = request.get("prompt")
    if isinstance(prompt, list) and all(isinstance(token, int) for token in prompt):
        return len(prompt)
    text = json.dumps([prompt, request.get("messages"), request.get("tools")], ensure_ascii=False)
    return len(text.encode(errors="replace")) // _CHARACTERS_PER_TOKEN


def max_tokens_of(request: dict[str, Any]) -> int:
    limit = request.get("max_tokens") or request.get("max_completion_tokens")
    return limit if isinstance(limit, int) and limit > 0 else _DEFAULT_MAX_TOKENS


@dataclass
class _OpenRequest:
    prompt_tokens: int
    max_tokens: int
    pieces: int = 0
    over_limit_since: float | None = None


class StallDetector:
    """Watches all open requests to one server. `stall` holds a message once the server has stalled."""

    def __init__(
        self, http: httpx.Client, timeout_s: float, has_slots: bool, is_computing: Callable[[], bool] | None
    ) -> None:
        self.stall: str | None = None
        self._http = http
        self._timeout_s = timeout_s
        self._has_slots = has_slots
        self._is_computing = is_computing
        self._pace = Pace()
        self._lock = threading.Lock()
        self._check_lock = threading.Lock()
        self._open: dict[Answer, _OpenRequest] = {}
        self._checked_at = time.monotonic()
        self._unanswered_s = 0.0
        """Seconds since any output arrived."""
        self._silent_s = 0.0
        """Seconds since any output arrived, or /slots showed progress."""
        self._slots: object = None
        self._slots_read_at = 0.0
        self._streams_ids = False

    @contextmanager
    def track(self, answer: Answer) -> Iterator[None]:
        entry = _OpenRequest(_estimate_prompt_tokens(answer.request), max_tokens_of(answer.request))
        with self._lock:
            if not self._open:
                self._checked_at = self._slots_read_at = time.monotonic()
                self._silent_s = self._unanswered_s = 0
            self._open[answer] = entry
        try:
            yield
        finally:
            with self._lock:
                del self._open[answer]
                self._silent_s = self._unanswered_s = 0
                if answer.done.is_set() and answer.draft.has_choice:
                    self._record_speed(answer, entry)

    def is_endless(self, answer: Answer) -> bool:
        """Whether the reply has run far past its max_tokens."""
        entry, pieces = self._open[answer], answer.draft.pieces
        if pieces <= _PIECES_PER_TOKEN * entry.max_tokens:
            return False
        entry.over_limit_since = entry.over_limit_since or time.monotonic()
        is_flood = pieces > _FLOOD_PIECES_PER_TOKEN * entry.max_tokens + _FLOOD_PIECES
        return is_flood or time.monotonic() - entry.over_limit_since > STALL_FLOOR_SECONDS

    def check(self) -> None:
        """Set `stall` if the server has stalled. Every waiting thread calls this; only one at a time does the work."""
        if not self._check_lock.acquire(blocking=False):
            return
        try:
            self._count_silence()
            # Poll /slots only while no output arrives, so that the polling does not disturb a timed stream.
            unseen_s = min(self._unanswered_s, time.monotonic() - self._slots_read_at)
            if self._has_slots and unseen_s > min(1, STALL_FLOOR_SECONDS / 10):
                self._read_slots()
            if not self.stall and self._is_overdue():
                self._confirm_stall()
        finally:
            self._check_lock.release()

    def _record_speed(self, answer: Answer, entry: _OpenRequest) -> None:
        draft, now = answer.draft, time.perf_counter()
        reply = draft.reply()
        tokens = reply.tokens or max(draft.pieces, len((reply.content + reply.reasoning).split()))
        first_piece_s = next((chunk.arrived_at for chunk in draft.chunks if chunk.has_output), now) - answer.sent_at
        self._pace.learn(reply.prompt_tokens or entry.prompt_tokens, first_piece_s, tokens, now - answer.sent_at)
        self._streams_ids |= draft.pieces > 1 and len(reply.token_ids) == reply.tokens

    def _count_silence(self, longest_gap_s: float = _LONGEST_GAP_SECONDS) -> None:
        with self._lock:
            now = time.monotonic()
            gap, self._checked_at = min(now - self._checked_at, longest_gap_s), now
            self._silent_s += gap
            self._unanswered_s += gap
            for answer, entry in self._open.items():
                if answer.draft.pieces > entry.pieces or answer.done.is_set():
                    entry.pieces = answer.draft.pieces
                    self._silent_s = self._unanswered_s = 0

    def _read_slots(self) -> None:
        """Check llama-server's /slots for progress in any slot."""
        try:
            response = self._http.get("/slots", timeout=min(_SLOTS_SECONDS, STALL_FLOOR_SECONDS))
            slots = [
                (slot.get("id_task"), slot.get("n_prompt_tokens_processed"), slot["next_token"])
                for slot in response.raise_for_status().json()
                if "next_token" in slot
            ]
        except httpx.TransportError:
            pass  # it may answer only between batches
        except (httpx.HTTPError, ValueError, TypeError, AttributeError):
            self._has_slots, self._slots = False, None
        else:
            if slots and slots != self._slots:
                self._slots, self._silent_s = slots, 0
        self._slots_read_at = time.monotonic()
        self._count_silence(_SLOTS_SECONDS + _LONGEST_GAP_SECONDS)

    def _is_overdue(self) -> bool:
        with self._lock:
            streams_ids = self._streams_ids and all(answer.request.get("stream") for answer in self._open)
            if self._silent_s > self._allowed_silence_s(sees_every_token=streams_ids or self._slots is not None):
                return True
            # /slots also shows progress for other clients' requests, which must not keep ours waiting forever.
            longest_s = _SHARED_SERVER_FACTOR * max(self._timeout_s, self._allowed_silence_s(sees_every_token=False))
            return self._unanswered_s > longest_s

    def _allowed_silence_s(self, sees_every_token: bool) -> float:
        """Return the longest allowed silence.

        Unless every token is visible to us, the whole rest of a reply may be generated before anything is sent.
        """
        unseen = _UNSEEN_TOKENS if sees_every_token else math.inf
        work = []
        for entry in self._open.values():
            output = int(min(unseen, max(entry.max_tokens - entry.pieces, 1)))
            # Count the prompt even if the answer has begun: a server that is short of memory may prefill it again.
            work.append(Work(entry.prompt_tokens, output, entry.prompt_tokens + entry.pieces + output))
        return self._pace.patience_s(work) or self._timeout_s

    def _confirm_stall(self) -> None:
        started = time.monotonic()
        # An engine that uses the CPU has not stalled: it may be compiling a kernel, or sharing its cores.
        is_busy = self._is_computing is not None and self._silent_s < self._timeout_s and self._is_computing()
        health = "" if is_busy else self._describe_health()
        self._count_silence(time.monotonic() - started)
        if not is_busy and self._is_overdue():
            count = len(self._open)
            requests = "1 request" if count == 1 else f"{count} requests"
            self.stall = f"The server sent no token for {self._unanswered_s:.0f} s with {requests} open; {health}."

    def _describe_health(self) -> str:
        try:
            status = self._http.get("/health", timeout=_HEALTH_SECONDS).status_code
        except httpx.HTTPError:
            return "/health did not answer either"
        if status == httpx.codes.NOT_FOUND:
            return "it has no /health, but still accepts connections"
        return "/health still answers OK" if httpx.codes.is_success(status) else f"/health gave HTTP {status}"
