"""Decides whether a free-form reply has the expected answer."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

_NUMBER = re.compile(r"(?:(?<![\w)])-)?[$€£]?(?:(?:\d{1,3}(?:,\d{3}(?!\d))+|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII)
_MARKED = re.compile(r"\\boxed\{([^{}]*)|^#### *(-?\$?[\d.,]+) *$", re.MULTILINE)


def is_right(reply: str, answers: Sequence[str]) -> bool:
    """A number must be the reply's last, or the one that it marks as the result. Any other answer must occur in it."""
    reply = _normalize(reply)
    return any(_has_answer(reply, _normalize(answer).strip().removesuffix(".")) for answer in answers)


def _normalize(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold()
    return text.replace("\u2212", "-").replace("\u2019", "'").replace("{,}", ",")


def _has_answer(reply: str, answer: str) -> bool:
    if _NUMBER.fullmatch(number := answer.removesuffix("%")):
        marked = ["".join(groups) for groups in _MARKED.findall(reply)]
        found = _NUMBER.findall(marked[-1] if marked else reply)
        return bool(found) and _read_number(found[-1]) == _read_number(number)
    # Chinese, Japanese and Thai have no spaces between words, so only ASCII letters and digits must not adjoin.
    words = r"\s+".join(map(re.escape, answer.split()))
    return bool(words and re.search(rf"(?<![a-z0-9]){words}(?![a-z0-9])", reply))


def _read_number(text: str) -> Decimal:
    return Decimal(re.sub(r"[^\d.-]", "", text))
