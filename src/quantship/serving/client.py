"""A client for an OpenAI-compatible server."""

import json
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, as_completed
from contextlib import ExitStack
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import httpx
import tenacity

from quantship.core.parallel import check_interruption
from quantship.serving.dialect import GENERIC, Dialect
from quantship.serving.exchange import Answer, Exchange
from quantship.serving.reply import PartialReply, Reply
from quantship.serving.stalls import StallDetector, max_tokens_of

T = TypeVar("T")
BUSY_PAUSES_SECONDS = (0.5, 1.0, 2.0, 4.0, 8.0)
_BUSY = (429, 503)
_REJECTED = (400, 404, 405, 406, 415, 422, 500, 501)
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
# `stream` is not optional: most clients stream, so a server that cannot is broken.
_OPTIONAL_FIELDS = re.compile(
    r"stream_options|top_[kp]|min_p|typical_p|(repetition|repeat|presence|frequency)_penalty|seed"
    r"|chat_template_kwargs|reasoning_effort|parallel_tool_calls"
)
_LONGEST_PAUSE_SECONDS = 60
_TICK_SECONDS = 0.05
# Poll less often in a benchmark, where polling delays the thread that takes the times.
_TIMING_TICK_SECONDS = 0.25
_cancellation: ContextVar[threading.Event] = ContextVar("cancellation")


class RequestRefusedError(Exception):
    """The server answered with an HTTP error."""


@dataclass(frozen=True)
class Streamed:
    """A reply, with the times at which its parts arrived."""

    sent_at: float
    """A `time.perf_counter` reading."""
    draft: PartialReply
    reply: Reply


@dataclass(frozen=True)
class Round:
    """The replies to requests that were sent together, and what reading them cost this client."""

    streams: list[Streamed]
    """In the order of the requests. If one of them failed, it may be the only one."""
    seconds: float
    cpu_seconds: float = 0
    """The CPU time of the one thread that reads all the streams."""
    lag_seconds: float = 0
    """The total length of the long pauses in which no stream was read."""
    queued_seconds: float = 0
    """The time that the reading thread was runnable, but waited for a CPU core."""


class Client:
    def __init__(
        self,
        http: httpx.Client,
        model: str,
        dialect: Dialect = GENERIC,
        is_computing: Callable[[], bool] | None = None,
    ) -> None:
        """The read timeout of `http` is the longest allowed silence until the server's speed is known."""
        self.http = http
        self.model = model
        self.dialect = dialect
        self.refused_fields: set[str] = set()
        """The optional fields that `reply` leaves out, because the server refuses requests that have them."""
        self._accepted_fields: set[str] = set()
        self._stalls = StallDetector(http, http.timeout.read or float("inf"), dialect.has_slots_route, is_computing)

    @property
    def has_stalled(self) -> bool:
        return self._stalls.stall is not None

    def reply(self, route: str, body: dict[str, Any]) -> Reply:
        """Request a chat or text completion, from any thread. A failure is returned in `Reply.error`, not raised.

        A request that is refused because of an optional field is sent again without that field.
        """
        retry_while_busy = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda reply: reply.refusal and reply.status in _BUSY),
            stop=tenacity.stop_after_attempt(len(BUSY_PAUSES_SECONDS) + 1),
            wait=_choose_busy_pause,
            sleep=_pause,
            retry_error_callback=_last_reply,
        )
        fields = {"model": self.model, **_STREAM, **self.dialect.extra_fields, **body}
        if not fields["stream"]:
            del fields["stream"], fields["stream_options"]
        left_out = set(self.refused_fields)
        while True:
            request = {name: value for name, value in fields.items() if name not in left_out}
            reply = retry_while_busy(self._send, route, request)
            if not reply.error:
                # Only a successful retry proves that the dropped fields caused the error.
                self.refused_fields |= left_out
                self._accepted_fields.update(request)
            if not (refused := self._find_refused_fields(request, reply)):
                return reply
            left_out |= refused

    def run_concurrently(self, jobs: Sequence[Callable[[], T]], workers: int) -> list[T]:
        """Run the jobs in threads, and return their results in order.

        An interrupt or an exception in one job cancels the others, with their open requests.
        """
        results: list[Future[T]] = [Future() for _ in jobs]
        waiting, cancelled = deque(zip(jobs, results, strict=True)), threading.Event()

        def work() -> None:
            _cancellation.set(cancelled)
            while not cancelled.is_set():
                try:
                    job, result = waiting.popleft()
                except IndexError:
                    return
                try:
                    result.set_result(job())
                except BaseException as error:
                    result.set_exception(error)

        try:
            # Daemon threads, because Python waits for a pool's threads before it exits.
            for _ in range(min(max(workers, 1), len(jobs))):
                threading.Thread(target=copy_context().run, args=(work,), daemon=True).start()
            for finished in as_completed(results):
                finished.result()
        finally:
            cancelled.set()
        return [result.result() for result in results]

    def post(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        response = self.http.post(route, json={"model": self.model, **body})
        # vLLM can answer with the status 200 and an error when its engine dies during the request.
        if response.is_error or (document := dict(json.loads(response.text))).get("error"):
            raise RequestRefusedError(f"HTTP {response.status_code}: {hide_api_key(self.http, response.text)[:300]}")
        return document

    def stream_together(self, route: str, bodies: Sequence[dict[str, Any]]) -> Round:
        """Send streamed requests at once, unchanged and without retries. Raise only if a connection fails."""
        from quantship.serving.recording import Batch  # aiohttp is slow to import

        batch = Batch(self.http, route, [{"model": self.model, **_STREAM, **body} for body in bodies])
        with ExitStack() as stack:
            tracked = {answer: stack.enter_context(ExitStack()) for answer in batch.answers}
            for answer, tracking in tracked.items():
                tracking.enter_context(self._stalls.track(answer))
            stack.callback(batch.stop)
            batch.start()
            while not batch.done.wait(_TIMING_TICK_SECONDS):
                check_interruption()
                for answer in [answer for answer in tracked if answer.done.is_set()]:
                    tracked.pop(answer).close()
                self._stalls.check()
                for answer in tracked:
                    if reply := self._cut_off(answer):
                        return Round([Streamed(answer.sent_at, answer.draft, reply)], batch.seconds)
        streams = []
        for answer in [batch.failed] if batch.failed else batch.answers:
            if answer.connection_error:
                raise answer.connection_error
            streams.append(Streamed(answer.sent_at, answer.draft, self._read_reply(answer)))
        return Round(streams, batch.seconds, batch.cpu_seconds, batch.lag_seconds, batch.queued_seconds)

    def tokenize(self, text: str, *, add_special: bool = False) -> list[int]:
        # Not in OpenAI's API: llama-server reads the first pair of keys, vLLM the second.
        body = {"content": text, "add_special": add_special, "prompt": text, "add_special_tokens": add_special}
        return list(self.post("/tokenize", body)["tokens"])

    def _find_refused_fields(self, request: dict[str, Any], reply: Reply) -> set[str]:
        """Return the optional fields that may have caused the error, except those that the server accepted before."""
        if not reply.refusal or reply.status not in _REJECTED:
            return set()
        extras = self.dialect.extra_fields.keys() - {"stream"}
        suspects = {name for name in request if name in extras or _OPTIONAL_FIELDS.fullmatch(name)}
        suspects -= self._accepted_fields
        named = {name for name in suspects if re.search(rf"\b{name}\b", reply.refusal.body, re.IGNORECASE)}
        # Drop fields that the error does not name only as a last resort, so that a retry hides no server failure.
        if named or self.dialect.is_exact or reply.status not in (400, 422):
            return named
        return suspects

    def _send(self, route: str, request: dict[str, Any]) -> Reply:
        if self._stalls.stall:
            return Reply(error=self._stalls.stall, stalled=True)
        _pause(0)
        exchange = Exchange(self.http, route, request)
        try:
            with self._stalls.track(exchange):
                while not exchange.done.wait(_TICK_SECONDS):
                    _pause(0)
                    self._stalls.check()
                    if reply := self._cut_off(exchange):
                        return reply
                return self._read_reply(exchange)
        finally:
            exchange.canceller.cancel()

    def _cut_off(self, answer: Answer) -> Reply | None:
        """Return the reply so far, with an error, if the server has stalled or does not stop."""
        if self._stalls.stall:
            return replace(answer.draft.reply(), error=self._stalls.stall, stalled=True)
        if self._stalls.is_endless(answer):
            error = (
                f"The server kept generating past max_tokens ({max_tokens_of(answer.request)}), "
                f"and was cut off after {answer.draft.pieces} streamed chunks."
            )
            return replace(answer.draft.reply(), error=error)
        return None

    def _read_reply(self, answer: Answer) -> Reply:
        reply = answer.reply()
        return replace(reply, error=reply.error and hide_api_key(self.http, reply.error))


def hide_api_key(http: httpx.Client, text: str) -> str:
    """Replace the API key in `text` with ***, since some servers quote it in their errors."""
    key = http.headers.get("Authorization", "").partition(" ")[2]
    return text.replace(key, "***") if key else text


def _last_reply(state: tenacity.RetryCallState) -> Any:
    assert state.outcome
    return state.outcome.result()


def _choose_busy_pause(state: tenacity.RetryCallState) -> float:
    """Wait longer after each attempt, and at least as long as the Retry-After header asks."""
    retry_after = _last_reply(state).refusal.retry_after
    asked_s = float(retry_after) if retry_after.isdecimal() else 0
    return min(max(asked_s, *BUSY_PAUSES_SECONDS[: state.attempt_number]), _LONGEST_PAUSE_SECONDS)


def _pause(seconds: float) -> None:
    """Sleep, or raise CancelledError if this job of `run_concurrently` has been cancelled."""
    if (cancelled := _cancellation.get(None)) is None:
        time.sleep(seconds)
    elif cancelled.wait(seconds):
        raise CancelledError


def read_draft_counts(client: Client) -> tuple[int, int] | None:
    """Read the server's counts of drafted and accepted speculative tokens, or None if it has none."""
    if not client.dialect.draft_counters:
        return None
    text = client.http.get("/metrics").text
    drafted, accepted = (
        re.findall(rf"^{name}\S* (\S+)$", text, re.MULTILINE) for name in client.dialect.draft_counters
    )
    return (round(sum(map(float, drafted))), round(sum(map(float, accepted)))) if drafted else None
