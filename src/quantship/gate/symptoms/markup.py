"""Takes raw text apart as a server's parsers would: inline reasoning, tool calls and content."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field

from quantship.gate.symptoms.context import Context
from quantship.gate.symptoms.leaks import is_mentioned
from quantship.gate.symptoms.symptom import Symptom, excerpt

_THINK = r"(?:\w{1,8}[:|])?think(?:ing)?"
_THINK_OPEN = re.compile(rf"\s*(?:<{_THINK}>|\[THINK\]|◁think▷|<\|START_THINKING\|>|<\|channel>thought)")
# An answer may hold these as plain XML, so they count only at its start, and only where they never close.
_THOUGHT_OPEN = re.compile(r"\s*<(thoughts?|reasoning|reflection|scratchpad|inner_monologue)>")
_THINK_CLOSE = re.compile(rf"</{_THINK}>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>|<channel\|>")
_CALL = r"(?:\w{1,8}[:|])?(?:tool_calls?|function_calls?|TOOLCALL)"
_CALL_OPEN = (
    rf"<{_CALL}>|<function=|<\|tool_call(?:_start\||s_section_begin\|)?>|<\|START_ACTION\|>"
    r"|<\uff5ctool▁calls▁begin\uff5c>"
)
_CALL_CLOSE = (
    rf"</{_CALL}>|</function>|<tool_call\|>|<\|tool_call(?:s_section)?_end\|>|<\|END_ACTION\|>"
    r"|<\uff5ctool▁calls▁end\uff5c>"
)
# These run to the end of the text.
_CALL_PREFIX = r"\[TOOL_CALLS\]|<\|python_tag\|>"
_CALL_PART = r"</?(?:parameter|arg_key|arg_value|invoke)\b"
_CALL_MARK = re.compile(f"(?=[<[])(?:(?P<open>{_CALL_OPEN})|(?P<close>{_CALL_CLOSE})|(?P<prefix>{_CALL_PREFIX}))")
_PART = re.compile(_CALL_PART)
_LOOSE_PART = re.compile(r"<parameter=|</?arg_(?:key|value)>")


@dataclass
class Parts:
    content: str
    reasoning: str = ""
    is_reasoning_open: bool = False
    calls: list[str] = field(default_factory=list)
    """What stood between the marks of each well-formed call."""
    broken_call: Symptom | None = None


def take_apart(text: str, prompt: str | None, has_reasoning: bool) -> Parts:
    """`has_reasoning` says that the server has taken the reasoning out already."""
    parts = Parts(text)
    if "<" not in text and "[" not in text and "◁" not in text:
        return parts
    opening, closing = _THINK_OPEN.match(text), _THINK_CLOSE.search(text)
    if not closing and (thought := _THOUGHT_OPEN.match(text)) and f"</{thought[1]}>" not in text:
        opening = thought
    if opening and not closing:
        if not re.match(r" (?:is|and|tags?|marks|opens|starts)\b", text[opening.end() : opening.end() + 8]):
            return Parts("", text[opening.end() :], is_reasoning_open=True)
    elif opening and closing:
        parts = Parts(text[closing.end() :], text[opening.end() : closing.start()])
    # Many templates put the opening mark into the prompt.
    elif closing and not has_reasoning and not is_mentioned(Context(text, prompt), closing):
        thoughts = text[: closing.start()]
        parts = Parts(text[closing.end() :], thoughts) if thoughts.strip() else parts
    _take_calls(parts, Context(parts.content, prompt))
    return parts


def _take_calls(parts: Parts, context: Context) -> None:
    text = context.text
    kept, kept_to, depth, body_start = [], 0, 0, 0
    broken_at: int | None = None
    for mark in _CALL_MARK.finditer(text):
        if depth == 0 and _is_talked_about(context, mark):
            continue
        if mark.lastgroup == "close" and depth == 0:
            broken_at = mark.start() - 100
        elif mark.lastgroup == "close":
            depth -= 1
            if depth == 0:
                parts.calls.append(text[body_start : mark.start()].strip())
                if not _is_well_formed(parts.calls[-1]):
                    parts.calls.pop()
                    broken_at = kept_to
                kept_to = mark.end()
        elif depth == 0:
            kept.append(text[kept_to : mark.start()])
            kept_to, body_start, depth = mark.start(), mark.end(), 1
            if mark.lastgroup == "prefix":
                bodies = [body.strip() for body in re.split(_CALL_PREFIX, text[body_start:])]
                parts.calls += filter(_is_well_formed, bodies)
                broken_at = broken_at if all(map(_is_well_formed, bodies)) else kept_to
                kept_to, depth = len(text), 0
                break
        else:
            depth += 1
    if depth:
        broken_at, kept_to = kept_to, len(text)
    parts.content = "".join([*kept, text[kept_to:]])
    loose = _LOOSE_PART.search(text, kept_to)
    if broken_at is None and loose and not _is_talked_about(context, loose):
        broken_at = loose.start() - 60
    if broken_at is not None:
        parts.broken_call = Symptom("tool_call", "a tool call with broken markup", excerpt(text, broken_at))


def _is_talked_about(context: Context, mark: re.Match[str]) -> bool:
    """A prompt with tools spells out the marks too, so only the answer's own words count."""
    starts_a_call = re.match(r"\s*[{\[<]|\w+[>\n<]", context.text[mark.end() : mark.end() + 80])
    return context.is_quoted(mark.start()) or (not starts_a_call and is_mentioned(context, mark, by_prompt=False))


def _is_well_formed(body: str) -> bool:
    tags = Counter(_PART.findall(body))
    if tags:
        return all(tags[tag] == tags[tag.replace("</", "<")] == tags["</" + tag.lstrip("</")] for tag in list(tags))
    # JSON, alone or after the tool's name.
    if named := re.match(r"(?:[\w.-]{1,100}(?:>|\[ARGS\]|\n))?\s*(?=\{|\[\s*\{)", body):
        try:
            json.loads(body[named.end() :], strict=False)
        except (ValueError, RecursionError):
            return False
        return True
    return bool(body) and body.count("{") == body.count("}") and body.count("(") == body.count(")")
