"""Judges saved outputs: JSONL with an answer or a conversation on each line."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from quantship.errors import InputError
from quantship.frozen import Frozen
from quantship.gate.report import Finding, Verdict
from quantship.gate.symptoms.answer import answer_symptoms
from quantship.gate.symptoms.session import session_symptoms
from quantship.gate.symptoms.symptom import Symptom, excerpt
from quantship.text_files import parse_json_object, read_lines

_FORMS = 'Write it as {"prompt": ..., "text": ...} or {"messages": [{"role": ..., "content": ...}, ...]}.'


class LineReport(Frozen):
    line: int
    """Counted from 1, blank lines included."""
    verdict: Verdict
    findings: tuple[Finding, ...]


# Unknown keys are ignored: other tools save their own beside ours.
class _Output(BaseModel):
    reasoning: str | None = None
    reasoning_content: str | None = None
    token_ids: list[int] | None = None
    tokens: int | None = None
    finish_reason: str | None = None
    error: Any = None


class _Answer(_Output):
    prompt: str | None = None
    text: str | None = None
    is_chat: bool | None = None


class _Message(_Output):
    role: Literal["system", "developer", "user", "assistant", "tool", "function", "ipython"]
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None


class _Conversation(BaseModel):
    messages: list[_Message]
    tools: list[dict[str, Any]] | None = None
    error: Any = None


def check_transcripts(path: Path) -> list[LineReport]:
    reports = []
    for number, line in read_lines(path):
        findings = tuple(_judge(line, f"{path}, line {number}"))
        reports.append(LineReport(line=number, verdict="fail" if findings else "pass", findings=findings))
    if not reports:
        raise InputError(f"{path} holds no transcript.", f"Give one JSON object on each line. {_FORMS}")
    return reports


def _judge(line: str, where: str) -> list[Finding]:
    try:
        entry = parse_json_object(line, where, has_unique_keys=True)
    except InputError as error:
        raise InputError(error.cause, f"Each transcript must be on one line of its own. {_FORMS}") from error
    try:
        return _judge_answer(entry, where) if entry.get("messages") is None else _judge_conversation(entry, where)
    except ValidationError as error:
        first = error.errors()[0]
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).lstrip(".")
        problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise InputError(f"{where}, {key}: {problem}.", _FORMS) from error


def _judge_answer(entry: dict[str, Any], where: str) -> list[Finding]:
    answer = _Answer.model_validate(entry)
    if answer.error is not None:
        return [_failed_request(answer.error)]
    if answer.text is None:
        keys = excerpt(", ".join(key for key, value in entry.items() if value is not None)) or "nothing"
        raise InputError(f"{where} has neither text nor messages; it has {keys}.", _FORMS)
    symptoms = answer_symptoms(
        answer.text,
        prompt=answer.prompt,
        reasoning=answer.reasoning_content or answer.reasoning or "",
        token_ids=answer.token_ids or (),
        tokens=answer.tokens,
        finish_reason=answer.finish_reason,
        is_chat=answer.is_chat is not False,
    )
    return list(map(_finding, symptoms))


def _judge_conversation(entry: dict[str, Any], where: str) -> list[Finding]:
    conversation = _Conversation.model_validate(entry)
    parts: list[_Conversation | _Message] = [conversation, *conversation.messages]
    errors = [part.error for part in parts if _is_failed_request(part)]
    if not errors and not any(message.role == "assistant" for message in conversation.messages):
        raise InputError(f"{where} has no assistant turn to judge.", "Save the model's answers in the conversation.")
    messages = [
        raw | {"token_ids": read.token_ids, "tokens": read.tokens}
        for raw, read in zip(entry["messages"], conversation.messages, strict=True)
    ]
    findings = map(_finding, session_symptoms(messages, conversation.tools))
    return [*map(_failed_request, errors[:1]), *findings]


def _is_failed_request(part: _Conversation | _Message) -> bool:
    """A tool's error is no fault of the model's."""
    return part.error is not None and (isinstance(part, _Conversation) or part.role == "assistant")


def _failed_request(error: object) -> Finding:
    return Finding(check="answer", severity="error", message=f"The request failed: {excerpt(str(error))}")


def _finding(symptom: Symptom) -> Finding:
    evidence = f": {symptom.quote!r}" if symptom.quote else "."
    return Finding(check=symptom.kind, severity="error", message=f"The model gave {symptom.description}{evidence}")
