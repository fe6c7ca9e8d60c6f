"""What a tool's result says, apart from its clock readings, its request ids and its echo of the call."""

import re

from quantship.gate.symptoms.tool_calls import Call

_SHORT = 300
_NOISE = re.compile(
    r"\b(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?|\b\d{1,9}(?:\.\d{1,9})? ?(?:[mnµu]?s|sec(?:ond)?s?)\b"
    r"|\b0x[0-9a-f]{8,16}\b|\b(?:(?:req(?:uest)?|trace|span|correlation)[-_ ]?id|pid|timestamp|ts"
    r"|(?:duration|elapsed|latency|took)\w{0,8})\W{1,4}[\w.-]{1,64}",
    re.IGNORECASE,
)
_ID = re.compile(r"\b(?=[a-f-]{0,16}\d)[0-9a-f][0-9a-f-]{7,63}\b")
_NO_FAILURE = re.compile(
    r"(?:error|fail)\w{0,8}\W{1,4}(?:(?:null|none|nil|false|0)\b|\[\]|\{\}|\"\")|\b(?:0|no|without) (?:error|fail)\w*"
)
_FAILURE = re.compile(
    r"error|fail|not found|\bno (?:such|(?:\w+ )?match|result)|denied|invalid|end of file|\b0 (?:match|result)"
    r"|out of range|does not exist"
)
_NOTHING = re.compile(r"^\W*$|\[\]")
_WAITING = re.compile(
    r"\b(?:pending|running|queued|in.progress|processing|waiting|not (?:yet )?ready|starting|scheduled|still)\b"
    r"|(?:^|\b(?:status|state|phase|is))\W{0,5}(?!missing|nothing|warning)[a-z]{3,}ing\b"
)
_LINE_END = re.compile(r"\n|\\n")
_NUMBER = re.compile(r"\d+")


def is_failure(result: str) -> bool:
    ends = result if len(result) <= 2 * _SHORT else f"{result[:_SHORT]}\n{result[-_SHORT:]}"
    return bool(_FAILURE.search(_NO_FAILURE.sub("", ends.lower())))


def is_nothing(result: str) -> bool:
    return len(result) < _SHORT and bool(_NOTHING.search(result))


def is_waiting(result: str) -> bool:
    lowered = result[:_SHORT].lower()
    return len(result) < _SHORT and bool(_WAITING.search(lowered)) and "fail" not in _NO_FAILURE.sub("", lowered)


def without_noise(result: str) -> str:
    """A new id can be all that a call is for, but not one that comes with an error."""
    return _NOISE.sub("", _ID.sub("", result) if is_failure(result) else result)


def without_echo(call: Call) -> str:
    """Only a short result is a message about the call."""
    result = call.result or ""
    if len(result) > _SHORT:
        return result
    values = [value for _, value in call.values[:16] if len(value) <= _SHORT]
    words = {word.strip("'\"") for value in values for word in value.split()}
    numbers = set(_NUMBER.findall(" ".join(values)))
    result = without_noise(result)
    for word in sorted(words, key=len, reverse=True):
        if len(word) >= 3 and not word.isdecimal():
            result = result.replace(word, "")
    return _NUMBER.sub(lambda number: "" if number[0] in numbers else number[0], result)


def lines_of(result: str) -> list[str]:
    """Also of a file that comes inside JSON."""
    return [line for line in _LINE_END.split(result) if line.strip()]
