"""Reads the answer to one request, in a thread of its own so that it can be given a deadline and abandoned."""

import socket
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import httpx
from httpx_sse import EventSource

from quantship.serving.reply import BadAnswerError, PartialReply, Refusal, Reply, ending_error, error_message, quote

CONNECT_SECONDS = 10
MAX_BYTES = 1 << 26
EVENT_STREAM = "text/event-stream"


class Canceller:
    """Cancels one request from another thread. The request needs a new connection, and `trace` as its extension."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self._socket: socket.socket | None = None

    def trace(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._socket = details["return_value"].get_extra_info("socket")
            if self.is_cancelled:
                self.cancel()

    def cancel(self) -> None:
        """Shut the socket down, which wakes the reading thread and stops generation. Closing it would do neither."""
        self.is_cancelled = True
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)


class DeadlineClient(httpx.Client):
    """An HTTP client whose read timeout covers a whole non-streamed response, not each read."""

    def send(self, request: httpx.Request, *, stream: bool = False, **options: Any) -> httpx.Response:
        if stream:
            return super().send(request, stream=True, **options)
        canceller, limit_s = Canceller(), request.extensions["timeout"]["read"]
        request.extensions["trace"] = canceller.trace
        timer = threading.Timer(limit_s, canceller.cancel)
        timer.daemon = True
        timer.start()
        try:
            response = super().send(request, **options)
        except httpx.TransportError:
            if not canceller.is_cancelled:
                raise
        finally:
            timer.cancel()
        # A body without a declared length seems complete when its connection is shut down.
        if canceller.is_cancelled:
            raise httpx.ReadTimeout(f"No complete response in {limit_s:g} s.", request=request)
        return response


class Answer:
    """One request, and the checks of its response, whichever HTTP client reads it."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.request = request
        self.draft = PartialReply()
        self.done = threading.Event()
        self.sent_at = time.perf_counter()
        self.connection_error: httpx.HTTPError | None = None
        self._refusal: Refusal | None = None
        self._failure: BaseException | None = None

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def reply(self) -> Reply:
        reply, failure = self.draft.reply(), self._failure
        if isinstance(failure, BadAnswerError):
            return replace(reply, error=str(failure), status=failure.status, refusal=self._refusal)
        if failure:
            raise failure
        return replace(reply, error=ending_error(reply.finish_reason))

    def _add_body(self, status: int, retry_after: str, content: bytes) -> None:
        """Read a response that is not a stream."""
        body = content.decode("utf-8-sig", "replace")
        if not httpx.codes.is_success(status):
            self._refusal = Refusal(body, retry_after)
            raise BadAnswerError(f"HTTP {status}: {error_message(body)}", status)
        self.draft.add(body)
        if not self.draft.has_choice:
            raise BadAnswerError(f"The server's answer has no choices: {quote(body)}")

    def _add_event(self, data: str, arrived_at: float | None = None) -> bool:
        """Read one event of a stream. Return whether it ends the stream."""
        data = data.strip()
        if data == "[DONE]":
            if not self.draft.has_choice:
                raise BadAnswerError("The server's stream ended without an answer.")
            return True
        if data not in ("", "ping", "keep-alive"):
            self.draft.add(data, arrived_at)
        return False

    def _end_events(self) -> None:
        if not self.draft.finish_reason:
            raise BadAnswerError("The server broke off its answer: the stream ended without a finish reason.")

    def _fail(self, error: Exception) -> None:
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
            self.connection_error = error
            self._failure = BadAnswerError(f"Cannot connect to the server: {quote(str(error))}")
        elif not isinstance(error, httpx.HTTPError):
            self._failure = error
        elif not self.draft.finish_reason:
            self.connection_error = error
            self._failure = BadAnswerError(f"The server broke off its answer: {quote(str(error))}")


class Exchange(Answer):
    """Sends one request as soon as it is created, and collects the reply in a background thread."""

    def __init__(self, http: httpx.Client, route: str, request: dict[str, Any]) -> None:
        super().__init__(request)
        self.canceller = Canceller()
        threading.Thread(target=self._run, args=(http, route), daemon=True).start()

    def _run(self, http: httpx.Client, route: str) -> None:
        timeout = httpx.Timeout(None, connect=CONNECT_SECONDS)
        try:
            with http.stream(
                "POST", route, json=self.request, timeout=timeout, extensions={"trace": self.canceller.trace}
            ) as response:
                self._read(response)
        except Exception as error:
            if not self.canceller.is_cancelled:
                self._fail(error)
        finally:
            self.done.set()

    def _read(self, response: httpx.Response) -> None:
        blocks = _limit_size(response.iter_bytes())
        if not (response.is_success and EVENT_STREAM in response.headers.get("Content-Type", "")):
            self._add_body(response.status_code, response.headers.get("Retry-After", ""), b"".join(blocks))
            return
        # The blank line completes a last event that the server left open.
        for event in EventSource(open_events(chain(blocks, [b"\n\n"]))).iter_sse():
            if self._add_event(event.data):
                return
        self._end_events()


def open_events(blocks: Iterator[bytes] | AsyncIterator[bytes]) -> httpx.Response:
    """Wrap a stream's decoded body for `EventSource`."""
    return httpx.Response(200, headers={"Content-Type": EVENT_STREAM}, content=blocks, default_encoding="utf-8-sig")


def oversize_error(limit_bytes: int) -> BadAnswerError:
    return BadAnswerError(f"The server's answer had not ended after {limit_bytes >> 20} MiB.")


def _limit_size(blocks: Iterator[bytes]) -> Iterator[bytes]:
    size = 0
    for block in blocks:
        size += len(block)
        if size > MAX_BYTES:
            raise oversize_error(MAX_BYTES)
        yield block
