"""Builds benchmark requests of a given length, and times those that are sent together."""

import math
import random
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from quantship.corpus.documents import built_in_documents
from quantship.serving.client import Client, RequestRefusedError, Round, Streamed
from quantship.serving.dialect import CHAT, COMPLETION
from quantship.serving.reply import Chunk

# A buffered answer arrives in a small share of the time to its first token, and far faster than the prefill.
_BURST_SHARE, _BURST_FACTOR = 0.03, 5
_WARM_UP_TOKENS, _BRIEF_PROMPT_TOKENS = 8, 32
_OPENING_PIECES = 4
_SIZING_TRIES = 3
# For servers that do not accept token ids. The start of a chat template may come from the cache.
_TEXT_TOLERANCE, _TEMPLATE_TOKENS = 0.1, 8
_MOST_CACHED_SHARE = 0.25
_GO_ON = "\n\nGo on with this text, at great length."
_MOST_BUSY_SHARE, _MOST_QUEUED_SHARE, _MOST_LAG_SHARE = 0.9, 0.4, 0.1
_MOST_LATE_SHARE = 0.1
# The third such round voids a measurement. A long one is allowed one more for every four that were kept.
_MOST_CLIENT_BOUND_ROUNDS, _KEPT_ROUNDS_PER_EXCUSE = 3, 4


class InvalidTimingError(Exception):
    """The request failed or did not do the requested work, so its timing means nothing."""


class StalledTimingError(InvalidTimingError):
    """The server stopped sending tokens, so another form of request is not worth a try."""


class ClientBoundError(InvalidTimingError):
    """This client did not keep up with the server, so the times are the client's."""


@dataclass(frozen=True)
class Timing:
    """The timing of one request. Prefill ends with the first token, and decode runs from there to the last."""

    sent: float
    arrivals: tuple[float, ...]
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    drafted: tuple[int, int] | None = None
    """The drafted and the accepted tokens, if the response reports them."""

    @property
    def first_token_s(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def decode_s(self) -> float:
        return self.arrivals[-1] - self.arrivals[0]

    @property
    def prefilled_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens

    @property
    def decode_tokens_per_s(self) -> float:
        if not self.decode_s:
            return math.inf
        # Tokens that were read together with the first had been decoded before it was timed.
        return max(1, self.output_tokens - self.arrivals.count(self.arrivals[0])) / self.decode_s

    @property
    def is_burst(self) -> bool:
        is_brief = self.decode_s < _BURST_SHARE * self.first_token_s
        return is_brief and self.decode_tokens_per_s > _BURST_FACTOR * self.prompt_tokens / self.first_token_s

    @property
    def gaps_s(self) -> list[float]:
        """The times between tokens, without the last event, which usually only closes the answer."""
        return [later - earlier for earlier, later in pairwise(self.arrivals[: max(2, len(self.arrivals) - 1)])]


@dataclass(frozen=True)
class TimedRound:
    """The timings of requests that were sent together."""

    timings: list[Timing]
    cost: Round

    def find_client_limit(self, *, shares_cores: bool) -> str | None:
        """Say how the client was the limit, or return None if it kept up.

        Waiting for a core does not count if the server `shares_cores`, as an engine on the CPU does by design.
        """
        cost = self.cost
        queued = 0 if shares_cores else cost.queued_seconds / cost.seconds
        busy = min(1, cost.cpu_seconds / cost.seconds + queued)
        # A busy client that still reads each token before the next one arrives has kept up.
        late = statistics.fmean(gap == 0 for timing in self.timings for gap in timing.gaps_s)
        if late > _MOST_LATE_SHARE and queued >= _MOST_QUEUED_SHARE:
            return f"it waited for a CPU core for {queued:.0%} of the time, and read {late:.0%} of the tokens late"
        if late > _MOST_LATE_SHARE and busy >= _MOST_BUSY_SHARE:
            return f"it was busy for {busy:.0%} of the time, and read {late:.0%} of the tokens late"
        # On shared cores, whatever pauses the client often pauses the server too, and then no token waits.
        has_lagged = cost.lag_seconds > _MOST_LAG_SHARE * cost.seconds
        if has_lagged and (late > _MOST_LATE_SHARE or not shares_cores):
            return f"it was held up for {cost.lag_seconds * 1000:,.0f} ms of a round of {cost.seconds * 1000:,.0f} ms"
        if 2 * sum(not timing.decode_s for timing in self.timings) >= len(self.timings):
            return "whole answers had arrived before it read their first token"
        return None


class ClientCheck:
    """Leaves out the rounds in which the client was the limit, and voids the measurement if they recur."""

    def __init__(self, *, shares_cores: bool) -> None:
        self._shares_cores = shares_cores
        self._kept = self._left_out = 0

    def keeps(self, timed: TimedRound) -> bool:
        if not (limit := timed.find_client_limit(shares_cores=self._shares_cores)):
            self._kept += 1
            return True
        self._left_out += 1
        if self._left_out >= _MOST_CLIENT_BOUND_ROUNDS + self._kept // _KEPT_ROUNDS_PER_EXCUSE:
            raise ClientBoundError(f"quantship's client was the limit, not the server: {limit}.")
        return False


def time_requests(client: Client, route: str, requests: Sequence[Mapping[str, Any]]) -> TimedRound:
    bodies = [{"temperature": 0, **request, **client.dialect.no_cache_fields()} for request in requests]
    sent = client.stream_together(route, bodies)
    return TimedRound([_check_timing(streamed) for streamed in sent.streams], sent)


def _check_timing(streamed: Streamed) -> Timing:
    if streamed.reply.stalled:
        raise StalledTimingError(f"a stream stalled. {streamed.reply.error}")
    if streamed.reply.error:
        raise InvalidTimingError(f"a request failed ({streamed.reply.error.rstrip('.')}).")
    try:
        timing = _read_timing(streamed)
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        raise InvalidTimingError("the server's token counts are malformed.") from error
    if len(timing.arrivals) < 2 or timing.output_tokens < 2:
        raise InvalidTimingError("the server did not stream its answer, or ended it at once.")
    return timing


def _read_timing(streamed: Streamed) -> Timing:
    usage, own = streamed.draft.usage, streamed.draft.timings
    if not streamed.reply.finish_reason:
        raise InvalidTimingError("the server broke off an answer.")
    if not usage.get("prompt_tokens"):
        raise InvalidTimingError("the server does not count its tokens (stream_options.include_usage).")
    output_tokens = int(usage["completion_tokens"])
    return Timing(
        streamed.sent_at,
        _list_arrival_times(streamed.draft.chunks, output_tokens),
        int(usage["prompt_tokens"]),
        int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or own.get("cache_n") or 0),
        output_tokens,
        (own.get("draft_n", 0), own.get("draft_n_accepted", 0)) if own else None,
    )


def _list_arrival_times(chunks: Sequence[Chunk], output_tokens: int) -> tuple[float, ...]:
    """List when each token arrived. Empty chunks count as tokens, unless there are more chunks than tokens."""
    if sum(chunk.has_output or not chunk.is_last for chunk in chunks) > output_tokens:
        chunks = [chunk for chunk in chunks if chunk.has_output or chunk.is_last]
    return tuple(chunk.arrived_at for chunk in chunks)


@dataclass(frozen=True)
class _RequestFormat:
    route: str
    takes_ids: bool
    ignores_eos: bool


_REQUEST_FORMATS = (
    _RequestFormat(COMPLETION, takes_ids=True, ignores_eos=True),
    *(_RequestFormat(route, False, ignores_eos) for ignores_eos in (True, False) for route in (COMPLETION, CHAT)),
)


class RequestSender:
    """Sends requests of a fixed length, with prompts that are never in the server's cache."""

    def __init__(self, client: Client, prompt_tokens: int, output_tokens: int) -> None:
        self._client, self._prompt_tokens, self._output_tokens = client, prompt_tokens, output_tokens
        self._form, self._length = _REQUEST_FORMATS[0], prompt_tokens
        # Unseeded, so that a server that was timed before does not have the prompts in its cache.
        self._random = random.Random()
        # Real text: random tokens make some models write invalid UTF-8, which a server holds back or refuses.
        turns = (turn["content"] for document in built_in_documents("evaluation") for turn in document["messages"])
        text = "\n\n".join(turn for turn in turns if turn.isascii())
        self._words, self._ids = text.split(), list[int]()
        with suppress(RequestRefusedError, ValueError, LookupError, TypeError):
            self._ids = client.tokenize(text)

    def warm_up(self, streams: int, *, is_brief: bool = False) -> None:
        """Find a request format that the server accepts and, for text prompts, the number of words to send."""
        if is_brief and self._ids and self._prompt_tokens > _BRIEF_PROMPT_TOKENS:
            self._length = _BRIEF_PROMPT_TOKENS
            self._send(min(self._output_tokens, _WARM_UP_TOKENS))
            self._length = self._prompt_tokens
            return
        self._choose_format()
        if streams > 1 and not is_brief:
            # A GPU engine compiles kernels and captures graphs when it first meets a batch size.
            self._send(min(self._output_tokens, _WARM_UP_TOKENS), streams)

    def time_round(self, streams: int) -> TimedRound:
        timed = self._send(self._output_tokens, streams)
        for timing in timed.timings:
            self._check_counts(timing)
        return timed

    def _choose_format(self) -> None:
        failures = []
        for form in (form for form in _REQUEST_FORMATS if self._ids or not form.takes_ids):
            self._form = form
            try:
                return self._calibrate_length()
            except StalledTimingError:
                raise
            except InvalidTimingError as error:
                failures.append(error)
        raise failures[0]

    def _check_counts(self, timing: Timing) -> None:
        wanted = (self._prompt_tokens, self._output_tokens)
        is_exact = (timing.prompt_tokens, timing.output_tokens) == wanted
        is_near = self._is_near(timing, 2.5) and wanted[1] / 4 <= timing.output_tokens <= wanted[1] + 1
        if not (is_exact if self._form.takes_ids else is_near):
            counts = f"{timing.prompt_tokens} tokens in and {timing.output_tokens} out"
            raise InvalidTimingError(f"the server counted {counts}, instead of {wanted[0]} and {wanted[1]}.")
        # If the cache cannot be turned off, two prompts may share their first tokens by chance.
        by_chance = 0 if self._client.dialect.no_cache_fields() else _OPENING_PIECES - 1
        if timing.cached_tokens > (by_chance if self._form.takes_ids else _MOST_CACHED_SHARE * timing.prompt_tokens):
            raise InvalidTimingError(f"the server took {timing.cached_tokens} prompt tokens from its cache.")

    def _calibrate_length(self) -> None:
        self._length = self._prompt_tokens if self._form.takes_ids else max(1, self._prompt_tokens // 3)
        for _ in range(_SIZING_TRIES):
            (timing,) = self._send(min(self._output_tokens, _WARM_UP_TOKENS)).timings
            if self._form.takes_ids:
                if timing.prompt_tokens != self._prompt_tokens:
                    raise InvalidTimingError(
                        f"the server counted {timing.prompt_tokens} tokens in a prompt of {self._length}."
                    )
                return
            self._length = max(1, round(self._length * self._prompt_tokens / timing.prompt_tokens))
            if self._is_near(timing, 1):
                return

    def _is_near(self, timing: Timing, tolerances: float) -> bool:
        allowed = tolerances * (_TEXT_TOLERANCE * self._prompt_tokens + _TEMPLATE_TOKENS)
        return abs(timing.prompt_tokens - self._prompt_tokens) <= allowed

    def _send(self, output_tokens: int, streams: int = 1) -> TimedRound:
        requests = [self._make_request(output_tokens) for _ in range(streams)]
        return time_requests(self._client, self._form.route, requests)

    def _make_request(self, output_tokens: int) -> dict[str, Any]:
        form = self._form
        request: dict[str, Any] = {"max_tokens": output_tokens}
        if form.ignores_eos:
            request["ignore_eos"] = True
        if form.takes_ids:
            request["prompt"] = self._make_prompt(self._ids)
        elif form.route == COMPLETION:
            request["prompt"] = " ".join(self._make_prompt(self._words))
        else:
            request["messages"] = [{"role": "user", "content": " ".join(self._make_prompt(self._words)) + _GO_ON}]
        return request

    def _make_prompt(self, pieces: list[Any]) -> list[Any]:
        """Start with random pieces, which defeat a prefix cache, and continue with one passage from a random offset.

        Identical streams would use the same experts, and a different passage would have a different token count.
        """
        opening, start = self._random.sample(pieces, _OPENING_PIECES), self._random.randrange(self._length)
        rest = (pieces[(start + index) % self._length % len(pieces)] for index in range(self._length))
        return [*opening, *rest][: self._length]
