"""A server's reply, assembled from the events of a stream or from one response body."""

import json
import re
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

TOO_LONG = re.compile(r"context|too (long|large)|max(imum)?.{0,20}(length|tokens)", re.IGNORECASE)
_QUOTE_CHARACTERS = 300
# OpenAI's finish reasons, and the names that TGI, Together, Mistral, Anthropic, Gemini and Cohere have for them.
_STOPPED = ("stop", "eos", "eos_token", "stop_sequence", "end_turn", "complete")
_CALLED = ("tool_calls", "tool_call", "tool_use", "function_call")
_CUT_OFF = ("length", "max_tokens", "max_output_tokens", "model_length")


@dataclass(frozen=True)
class Refusal:
    """An HTTP error's whole body, which may quote the API key, and its Retry-After header."""

    body: str
    retry_after: str


@dataclass(frozen=True)
class Reply:
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()
    """In OpenAI's form, with `arguments` as the raw text. An id is made up where the server gives none."""
    token_ids: tuple[int, ...] = ()
    """Every generated token, including those without text. Empty if the server does not return them."""
    tokens: int | None = None
    prompt_tokens: int | None = None
    finish_reason: str | None = None
    error: str | None = None
    """An HTTP error, an error event, a malformed or interrupted stream, or an abnormal finish reason."""
    status: int | None = None
    """The HTTP status of such an error."""
    refusal: Refusal | None = field(default=None, repr=False)
    stalled: bool = False
    """Whether the server stopped producing tokens; `error` has the details."""

    @property
    def is_too_long(self) -> bool:
        """Whether the server refused the request because it exceeds the context."""
        return self.status in (400, 413, 422) and bool(TOO_LONG.search(self.error or ""))


class BadAnswerError(Exception):
    """The server sent an error, or a response that is not a completion."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)

    def serialize(self, number: int) -> dict[str, Any]:
        # Mistral's templates take an id of nine letters or digits, and nothing else.
        call_id = _join_text([self.id]) or uuid.uuid5(uuid.NAMESPACE_OID, ascii((number, self))).hex[:9]
        function = {"name": _join_text([self.name]), "arguments": _join_text(self.arguments)}
        return {"id": call_id, "type": "function", "function": function}


@dataclass(frozen=True)
class Chunk:
    """One event of a stream that may hold a token."""

    arrived_at: float
    """A `time.perf_counter` reading."""
    has_output: bool
    is_last: bool


class PartialReply:
    """Accumulates a reply as its events arrive."""

    def __init__(self) -> None:
        self.pieces = 0
        """The number of events with output. Pings and empty events do not count."""
        self.chunks: list[Chunk] = []
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.has_choice = False
        self.usage: dict[str, Any] = {}
        self.timings: dict[str, Any] = {}
        """llama-server's own timings."""
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[_Call] = []
        self._call_at: dict[int, _Call] = {}

    def add(self, text: str, arrived_at: float | None = None) -> None:
        """Add one event of a stream, or a whole response body. By default it has arrived just now."""
        arrived_at = arrived_at or time.perf_counter()
        try:
            event = json.loads(text)
            if event.get("error") or event.get("object") == "error":
                code = event["error"].get("code") if isinstance(event.get("error"), dict) else event.get("code")
                raise BadAnswerError(f"The server reported an error: {error_message(text)}", _read_count(code))
            self.usage |= event.get("usage") or {}
            if isinstance(event.get("timings"), dict):
                self.timings |= event["timings"]
            for choice in (event.get("choices") or ())[:1]:
                self._add_choice(choice, (event.get("__verbose") or {}).get("tokens"), arrived_at)
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
            raise BadAnswerError(f"The server's answer is malformed: {quote(text)}") from error

    def reply(self) -> Reply:
        counted, ids = _read_count(self.usage.get("completion_tokens")), tuple(self.token_ids)
        return Reply(
            content=_join_text(self._content),
            reasoning=_join_text(self._reasoning),
            tool_calls=tuple(call.serialize(number) for number, call in enumerate(self._calls)),
            token_ids=ids,
            # A server that does not count tokens reports 0.
            tokens=counted or len(ids) or (None if self.pieces else counted),
            prompt_tokens=_read_count(self.usage.get("prompt_tokens")) or None,
            finish_reason=self.finish_reason,
        )

    def _add_choice(self, choice: dict[str, Any], verbose_ids: list[int] | None, arrived_at: float) -> None:
        message = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
        content = _read_text(message.get("content"))
        reasoning = _read_text(message.get("reasoning_content") or message.get("reasoning"))
        calls = [call for call in message.get("tool_calls") or () if not _is_empty_call(call)]
        ids = [int(token) for token in choice.get("token_ids") or verbose_ids or ()]
        self._content.append(content)
        self._reasoning.append(reasoning)
        self.token_ids += ids
        for call in calls:
            self._add_call(call, is_whole=not choice.get("delta"))
        finish_reason = standard_finish_reason(_join_text([_read_text(choice.get("finish_reason"))]))
        # A gateway may close an aborted stream with a "stop" of its own.
        if finish_reason and not ending_error(self.finish_reason):
            self.finish_reason = finish_reason
        has_output = bool(content or reasoning or calls or ids)
        self.pieces += has_output
        self.has_choice = True
        # An empty delta holds only the role or keeps the connection alive. An empty `text` can be an invisible token.
        if has_output or finish_reason or "delta" not in choice:
            self.chunks.append(Chunk(arrived_at, has_output, is_last=bool(finish_reason)))

    def _add_call(self, part: dict[str, Any], is_whole: bool) -> None:
        function = part.get("function") or {}
        given_id, name, arguments = (
            str(part.get("id") or ""),
            _read_text(function.get("name")),
            function.get("arguments"),
        )
        index = part.get("index")
        call = self._call_at.get(index or 0)
        # Some servers give no index, or the same index to every call. A new call then starts at a new id, or at a name
        # that comes with neither an id nor an index.
        begins = name and call and call.name and (given_id != call.id if given_id else index is None)
        if call is None or is_whole or begins:
            call = self._call_at[index or 0] = _Call()
            self._calls.append(call)
        call.id = call.id or given_id
        call.name += "" if name == call.name else name
        if arguments is not None:
            call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))


def standard_finish_reason(reason: str | None) -> str | None:
    """Return the finish reason in lower case, with every name for the token limit mapped to "length"."""
    reason = (reason or "").strip().lower()
    if reason in _CUT_OFF:
        return "length"
    return None if reason in ("", "null", "none") else reason


def ending_error(finish_reason: str | None) -> str | None:
    """Describe an abnormal finish reason. Return None for a stop, a tool call, the token limit or no reason at all."""
    reason = standard_finish_reason(finish_reason)
    if reason is None or reason in (*_STOPPED, *_CALLED, *_CUT_OFF):
        return None
    return f'The answer ended abnormally, with finish_reason "{quote(reason)}".'


def error_message(body: str) -> str:
    """Extract the message from an error response, whichever key the server uses for it."""
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return quote(body)
    for key in ("error", "message", "detail"):
        value = value.get(key) or value if isinstance(value, dict) else value
    return quote(value if isinstance(value, str) else json.dumps(value))


def quote(text: str) -> str:
    return _join_text([" ".join(text[: 4 * _QUOTE_CHARACTERS].split())[:_QUOTE_CHARACTERS]]) or "(nothing)"


def _is_empty_call(call: dict[str, Any]) -> bool:
    function = call.get("function") or {}
    return not (call.get("id") or function.get("name") or function.get("arguments"))


def _read_text(value: Any) -> str:
    if isinstance(value, list):
        return "".join(part.get("text") or "" for part in value)
    if value is not None and not isinstance(value, str):
        raise TypeError
    return value or ""


def _join_text(parts: list[str]) -> str:
    """Join the parts, and replace unpaired surrogates, which JSON allows and UTF-8 cannot encode."""
    return "".join(parts).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _read_count(value: object) -> int | None:
    return value if isinstance(value, int) and value >= 0 else None
