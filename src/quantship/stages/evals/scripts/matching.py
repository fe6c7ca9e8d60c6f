"""Decides whether a free-form reply has the expected answer."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

_NUMBER = re.compile(r"(?:(?<![\w)])-)?[$€£]?(?:(?:\d{1,3}(?:,\d{3}(?!\d))+|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)")
_STATED = re.compile(r"(?:^#### (?=\S+ *$)|\banswer(?: is|\W{0,2}:))\W*?(?=[-$.]?\w)(.*)", re.IGNORECASE | re.MULTILINE)
_END_OF_SENTENCE = re.compile(r"(?<=[.!?])\s")
# Each set's words are common in any explanation, so only the first one in a reply counts.
_LABELS = (
    re.compile(r"\b(?:yes|no)\b", re.IGNORECASE),
    re.compile(r"\b(?:true|false)\b", re.IGNORECASE),
    re.compile(r"^\W*[a-hA-H]\W*$|\b[B-H]\b|\bA\b(?! (?!is\b)[a-z])"),  # "A dog" is no choice
)


def is_right(reply: str, answers: Sequence[str]) -> bool:
    """Judge the part that the reply marks as its answer, or else all of it."""
    reply = _normalize(reply)
    marked = _BOXED.findall(reply) or _STATED.findall(reply)
    parts = [*reversed(marked), reply]
    return any(_has_answer(parts, _normalize(answer).strip().removesuffix(".")) for answer in answers)


def _normalize(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2019", "'").replace("{,}", ",")


def _has_answer(parts: list[str], answer: str) -> bool:
    if _NUMBER.fullmatch(number := answer.removesuffix("%")):
        *marked, reply = parts
        texts = [*(_END_OF_SENTENCE.split(text)[0] for text in marked), reply]
        found = next(filter(None, map(_NUMBER.findall, texts)), None)
        return bool(found and _read_number(found[-1]) == _read_number(number))
    if label := next((label for label in _LABELS if label.fullmatch(answer)), None):
        first = next(filter(None, map(label.search, parts)), None)
        return bool(first and _keep_letters(first[0]) == _keep_letters(answer))
    # Chinese, Japanese and Thai have no spaces between words, so only ASCII letters and digits must not adjoin.
    words = r"\s+".join(map(re.escape, answer.casefold().split()))
    return bool(words and re.search(rf"(?<![a-z0-9]){words}(?![a-z0-9])", parts[0].casefold()))


def _read_number(text: str) -> Decimal:
    return Decimal(re.sub(r"[^\d.-]", "", text))


def _keep_letters(text: str) -> str:
    return re.sub(r"\W", "", text).casefold()
