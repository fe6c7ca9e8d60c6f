"""Sends streamed requests together, and records when their bytes arrive.

While the clock runs, one thread only reads sockets and notes the time. The HTTP framing, the events and their JSON
are parsed afterwards, with the same checks as any other reply. aiohttp makes the connections, because it reads
all of them in one thread and lets another protocol take over a connection.
"""

import asyncio
import gc
import ssl
import threading
import time
import urllib.request
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import aiohttp
import httpx
from httpx_sse import EventSource

from quantship.core.errors import InputError
from quantship.serving.exchange import CONNECT_SECONDS, EVENT_STREAM, MAX_BYTES, Answer, open_events, oversize_error
from quantship.serving.stalls import max_tokens_of

_READ_BYTES = 1 << 16
_LAST_CHUNK = b"0\r\n\r\n"
_LEAST_LIMIT_BYTES, _BYTES_PER_TOKEN = 1 << 22, 1 << 10
# A server that accepts few connections at a time must get the first requests before the others can connect.
_GATHER_SECONDS = 1
_PROBE_SECONDS = 0.02
# A busy CPU makes every thread wait for a few milliseconds, which shifts the times but changes no rate.
_HARMLESS_LAG_SECONDS = 0.02
# A long round is parsed a little as it goes, so that errors and stalls are seen.
_PARSE_EVERY_SECONDS, _PARSE_SECONDS = 0.25, 0.02


class _Recorder(asyncio.BufferedProtocol):
    """Takes the place of aiohttp's protocol on one connection, and keeps its bytes with their times."""

    def __init__(self, transport: asyncio.Transport, buffer: memoryview, limit_bytes: int, batch: "Batch") -> None:
        self.blocks: deque[tuple[float, bytes]] = deque()
        self.room_bytes = limit_bytes
        self.is_closed = False
        self.parser: Any = transport.get_protocol()
        self._transport, self._buffer, self._batch = transport, buffer, batch
        self._close_error: Exception | None = None
        self._is_released = False
        transport.set_protocol(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.blocks.append((time.perf_counter(), block := self._buffer[:nbytes].tobytes()))
        self.room_bytes -= nbytes
        if self.room_bytes < 0:
            self._transport.abort()
        elif block.endswith(b"\r\n" + _LAST_CHUNK) or block == _LAST_CHUNK:
            self._batch.mark_received(self)  # some servers keep the connection open

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_closed, self._close_error = True, exc
        self._batch.mark_received(self)
        if self._is_released:
            self.parser.connection_lost(exc)

    def release(self) -> None:
        """Close the connection, which stops the server's generation, and tell aiohttp."""
        if self._is_released:
            return
        self._is_released = True
        if self.is_closed:
            self.parser.connection_lost(self._close_error)
        elif not self._transport.is_closing():
            self._transport.abort()


class RecordedAnswer(Answer):
    """One request of a batch."""

    def __init__(self, http: httpx.Client, route: str, request: dict[str, Any], batch: "Batch", streams: int) -> None:
        super().__init__(request)
        self._batch, self._message = batch, _build_request(http, route, request)
        self._limit_bytes = max(MAX_BYTES // streams, _LEAST_LIMIT_BYTES, _BYTES_PER_TOKEN * max_tokens_of(request))
        self._recorder: _Recorder | None = None
        self._arrived_at = 0.0

    @property
    def url(self) -> httpx.URL:
        return self._message.url

    async def run(self, session: aiohttp.ClientSession, proxy: str | None) -> None:
        headers = self._message.headers.multi_items()
        try:
            async with session.post(
                str(self.url), data=self._write_body(), headers=headers, proxy=proxy, allow_redirects=False
            ) as response:
                try:
                    await self._read(response)
                finally:
                    if self._recorder:
                        self._recorder.release()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            self._fail(_as_httpx_error(error))
        except Exception as error:
            self._fail(error)
        finally:
            self._batch.mark_connected(self)
            self._batch.mark_received(self._recorder or self)
            self.done.set()

    async def _write_body(self) -> AsyncIterator[bytes]:
        """Hold the request back until all are connected, so that connecting is not timed and staggers nothing."""
        self._batch.mark_connected(self)
        await self._batch.started.wait()
        self.sent_at = time.perf_counter()
        yield self._message.content

    async def _read(self, response: aiohttp.ClientResponse) -> None:
        is_success = httpx.codes.is_success(response.status)
        if not (is_success and EVENT_STREAM in response.headers.get("Content-Type", "")):
            body = bytearray()
            async for block in response.content.iter_any():
                body += block
                if len(body) > self._limit_bytes:
                    raise oversize_error(self._limit_bytes)
            self._add_body(response.status, response.headers.get("Retry-After", ""), bytes(body))
            return
        self._arrived_at = time.perf_counter()
        if response.connection and (transport := response.connection.transport):
            self._recorder = _Recorder(transport, self._batch.buffer, self._limit_bytes, self._batch)
        else:
            self._batch.mark_received(self)  # the whole answer came with its headers
        async for event in EventSource(open_events(self._replay(response.content))).aiter_sse():
            if self._add_event(event.data, self._arrived_at):
                return
        self._end_events()

    async def _replay(self, content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
        """Yield the decoded body, with `_arrived_at` set to the time at which each block of it arrived."""
        recorder, size = self._recorder, 0
        # Read what came with the headers now, since aiohttp may have paused the connection until then.
        block, is_last = content.read_nowait(), not recorder
        await self._batch.wait_for_turn(None)
        while True:
            while block:
                size += len(block)
                if size > self._limit_bytes:
                    raise oversize_error(self._limit_bytes)
                yield block
                block = content.read_nowait()
            if is_last or not recorder or content.at_eof():
                break
            await self._batch.wait_for_turn(recorder)
            if recorder.room_bytes < 0:
                raise oversize_error(self._limit_bytes)
            if recorder.blocks:
                self._arrived_at, raw = recorder.blocks.popleft()
                recorder.parser.data_received(raw)
            else:
                recorder.release()
                is_last = True
            block = content.read_nowait()
        yield b"\n\n"  # completes a last event that the server left open


class Batch:
    """A group of streamed requests, sent at once from a background thread. One failed request cancels the rest."""

    def __init__(self, http: httpx.Client, route: str, requests: Sequence[dict[str, Any]]) -> None:
        self.answers = [RecordedAnswer(http, route, request, self, len(requests)) for request in requests]
        self.done = threading.Event()
        self.failed: RecordedAnswer | None = None
        self.seconds = 0.0
        """The time from the first request until the last answer had arrived."""
        self.cpu_seconds = 0.0
        """The CPU time that the socket-reading thread used during the batch."""
        self.queued_seconds = 0.0
        """The time that the socket-reading thread was runnable, but waited for a CPU core."""
        self.lag_seconds = 0.0
        """The total length of the long pauses in which no socket was read."""
        self.buffer = memoryview(bytearray(_READ_BYTES))
        self.started, self._all_connected, self._all_received = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._connected: set[object] = set()
        self._received: set[object] = set()
        self._turns: deque[tuple[_Recorder | None, asyncio.Future[None]]] = deque()
        self._proxy = _find_proxy(self.answers[0].url) if http.trust_env else None
        is_secure = self.answers[0].url.scheme == "https" or (self._proxy or "").startswith("https:")
        self._tls: ssl.SSLContext | bool = _make_tls_context(http.trust_env) if is_secure else True
        self._is_cancelled = False
        self._crash: BaseException | None = None

    def start(self) -> None:
        threading.Thread(target=self._run_loop, daemon=True).start()

    def stop(self) -> None:
        """Close the connections that are still open."""
        self._is_cancelled = True
        self.done.wait(1)
        if self._crash:
            raise self._crash

    def mark_connected(self, stream: object) -> None:
        self._connected.add(stream)
        if len(self._connected) == len(self.answers):
            self._all_connected.set()

    def mark_received(self, stream: object) -> None:
        self._received.add(stream)
        if len(self._received) == len(self.answers):
            self._all_received.set()

    async def wait_for_turn(self, recorder: _Recorder | None) -> None:
        """Wait until a stream has something to parse, and may parse one block of it."""
        if not self.seconds:
            self._turns.append((recorder, turn := asyncio.get_running_loop().create_future()))
            await turn

    def _run_loop(self) -> None:
        try:
            asyncio.run(self._run())
        except BaseException as error:
            self._crash = error
        finally:
            self.done.set()

    async def _run(self) -> None:
        connector = aiohttp.TCPConnector(limit=0, force_close=True, ssl=self._tls)
        timeout = aiohttp.ClientTimeout(total=None, connect=CONNECT_SECONDS)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            tasks = [asyncio.create_task(answer.run(session, self._proxy)) for answer in self.answers]
            try:
                await _wait(self._all_connected, _GATHER_SECONDS)
                await self._run_clock()
                if self._all_received.is_set():
                    for _, turn in self._turns:
                        turn.set_result(None)
                    await asyncio.wait(tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def _run_clock(self) -> None:
        # A full collection takes 100 ms in a process that has imported Prefect and MLflow.
        was_collecting = gc.isenabled()
        gc.disable()
        queued_began, began, cpu_began = _read_queued_seconds(), time.perf_counter(), time.thread_time()
        parsed_at = began
        self.started.set()
        try:
            while not (self._all_received.is_set() or self._is_cancelled or self.failed):
                asked_at = time.perf_counter()
                if asked_at - parsed_at > _PARSE_EVERY_SECONDS:
                    await self._parse_until(asked_at + _PARSE_SECONDS)
                    parsed_at = time.perf_counter()
                    self.failed = next((answer for answer in self.answers if answer.has_failed), None)
                else:
                    await _wait(self._all_received, _PROBE_SECONDS)
                lag = time.perf_counter() - asked_at - max(_PROBE_SECONDS, _PARSE_SECONDS)
                if lag > _HARMLESS_LAG_SECONDS:
                    self.lag_seconds += lag
        finally:
            self.seconds, self.cpu_seconds = time.perf_counter() - began, time.thread_time() - cpu_began
            self.queued_seconds = _read_queued_seconds() - queued_began
            if was_collecting:
                gc.enable()

    async def _parse_until(self, deadline: float) -> None:
        """Let the streams parse one block each in turn. The sockets are read between any two blocks."""
        idle = 0
        while idle < len(self._turns) and time.perf_counter() < deadline:
            recorder, turn = self._turns.popleft()
            if recorder and not (recorder.blocks or recorder.is_closed):
                self._turns.append((recorder, turn))
                idle += 1
            else:
                turn.set_result(None)
                idle = 0
                await asyncio.sleep(0)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def _read_queued_seconds() -> float:
    """Return this thread's total wait for a CPU core, from Linux's scheduler statistics. 0 on other systems."""
    with suppress(OSError, ValueError, IndexError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0


def _build_request(http: httpx.Client, route: str, body: dict[str, Any]) -> httpx.Request:
    """Build the request that `http` would send, with its API key or the password in its URL."""
    # A compressing proxy holds tokens back.
    request = http.build_request("POST", route, json=body, headers={"Accept-Encoding": "identity"})
    request.headers["Connection"] = "close"
    if request.url.userinfo:
        request = next(httpx.BasicAuth(request.url.username, request.url.password).auth_flow(request))
        request.url = request.url.copy_with(userinfo=b"")
    return request


@cache
def _make_tls_context(trust_env: bool) -> ssl.SSLContext:
    return httpx.create_ssl_context(trust_env=trust_env)


def _find_proxy(url: httpx.URL) -> str | None:
    """Read the same variables as httpx. aiohttp's own look-up misses ALL_PROXY, and adds passwords from .netrc."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or any(map(urllib.request.proxy_bypass, (url.host, url.netloc.decode()))):
        return None
    if proxy.startswith("socks"):
        raise InputError(
            "The benchmark cannot use a SOCKS proxy.",
            f"Set {url.scheme.upper()}_PROXY to an HTTP proxy, or add {url.host} to NO_PROXY.",
        )
    return proxy if "://" in proxy else f"http://{proxy}"


def _as_httpx_error(error: Exception) -> httpx.TransportError:
    """Translate a failed connection into the error that the servers explain, without any URL and its secrets."""
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return httpx.ConnectTimeout("timed out")
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return httpx.ConnectError(f"the proxy answered with HTTP {error.status}")
    if isinstance(error, aiohttp.ClientConnectorError):
        return httpx.ConnectError(str(error.os_error))
    if isinstance(error, aiohttp.ClientPayloadError):
        return httpx.RemoteProtocolError("the connection closed before the end of the response")
    if isinstance(error, aiohttp.ClientResponseError | aiohttp.http.HttpProcessingError):
        return httpx.RemoteProtocolError("the response is not valid HTTP")
    return httpx.ReadError(getattr(error, "strerror", None) or "the connection was closed")
