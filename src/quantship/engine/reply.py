"""One answer of a server, put together from a stream's events or from a whole body."""

import json
import uuid
from dataclasses import dataclass, field
from typing import Any

_QUOTE_CHARACTERS = 300


@dataclass(frozen=True)
class Reply:
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()
    """In OpenAI's form, with `arguments` as the raw text. An id is made up where the server gives none."""
    token_ids: tuple[int, ...] = ()
    """All that were generated, invisible ones too. Empty where the server does not give them."""
    tokens: int | None = None
    prompt_tokens: int | None = None
    finish_reason: str | None = None
    error: str | None = None
    """An HTTP error, an error event, or a malformed or broken-off stream. What had arrived is kept."""
    status: int | None = None
    """The HTTP status of such an error."""
    stalled: bool = False
    """The server went idle; `error` has the details."""


class BadAnswerError(Exception):
    """The server sent an error, or something that is no answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class Draft:
    """A reply while it arrives."""

    def __init__(self) -> None:
        self.pieces = 0
        """Events that brought something. Pings and empty events do not count."""
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.has_choice = False
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[_Call] = []
        self._call_at: dict[int, _Call] = {}
        self._usage: dict[str, Any] = {}

    def add(self, text: str) -> None:
        """Takes one event of a stream, or a whole body."""
        try:
            event = json.loads(text)
            if event.get("error") or event.get("object") == "error":
                code = event["error"].get("code") if isinstance(event.get("error"), dict) else event.get("code")
                raise BadAnswerError(f"The server reported an error: {error_message(text)}", _count(code))
            self._usage = dict(event.get("usage") or self._usage)
            for choice in (event.get("choices") or ())[:1]:
                self._add_choice(choice, (event.get("__verbose") or {}).get("tokens"))
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
            raise BadAnswerError(f"The server's answer is malformed: {quote(text)}") from error

    def reply(self) -> Reply:
        calls = tuple(
            {
                # Mistral's templates take nine letters or digits, and nothing else.
                "id": _joined([call.id]) or uuid.uuid5(uuid.NAMESPACE_OID, ascii((number, call))).hex[:9],
                "type": "function",
                "function": {"name": _joined([call.name]), "arguments": _joined(call.arguments)},
            }
            for number, call in enumerate(self._calls)
        )
        counted, ids = _count(self._usage.get("completion_tokens")), tuple(self.token_ids)
        return Reply(
            content=_joined(self._content),
            reasoning=_joined(self._reasoning),
            tool_calls=calls,
            token_ids=ids,
            # A server that cannot count says 0.
            tokens=counted or len(ids) or (None if self.pieces else counted),
            prompt_tokens=_count(self._usage.get("prompt_tokens")) or None,
            finish_reason=self.finish_reason,
        )

    def _add_choice(self, choice: dict[str, Any], verbose_ids: list[int] | None) -> None:
        self.has_choice = True
        message = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
        content = _text(message.get("content"))
        reasoning = _text(message.get("reasoning_content") or message.get("reasoning"))
        calls = message.get("tool_calls") or ()
        ids = [int(token) for token in choice.get("token_ids") or verbose_ids or ()]
        self._content += filter(None, [content])
        self._reasoning += filter(None, [reasoning])
        self.token_ids += ids
        for call in calls:
            self._add_call(call, is_whole=not choice.get("delta"))
        self.finish_reason = _text(choice.get("finish_reason")) or self.finish_reason
        self.pieces += bool(content or reasoning or calls or ids)

    def _add_call(self, part: dict[str, Any], is_whole: bool) -> None:
        function = part.get("function") or {}
        given_id, name, arguments = str(part.get("id") or ""), _text(function.get("name")), function.get("arguments")
        index = part.get("index")
        call = self._call_at.get(index or 0)
        # Some servers give no index, or the same to every call: then a new id, or a name without one, begins the next.
        begins = name and call and call.name and (given_id != call.id if given_id else index is None)
        if call is None or is_whole or begins:
            call = self._call_at[index or 0] = _Call()
            self._calls.append(call)
        call.id = call.id or given_id
        call.name += "" if name == call.name else name
        if arguments is not None:
            call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))


def error_message(body: str) -> str:
    """The sentence in an error's body, wherever this server puts it."""
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return quote(body)
    for key in ("error", "message", "detail"):
        found = found.get(key) or found if isinstance(found, dict) else found
    return quote(found if isinstance(found, str) else json.dumps(found))


def quote(text: str) -> str:
    return _joined([" ".join(text[: 4 * _QUOTE_CHARACTERS].split())[:_QUOTE_CHARACTERS]]) or "(nothing)"


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "".join(part.get("text") or "" for part in value)
    if value is not None and not isinstance(value, str):
        raise TypeError
    return value or ""


def _joined(parts: list[str]) -> str:
    """JSON can carry half a surrogate pair, which no file or request could hold."""
    return "".join(parts).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and value >= 0 else None
