"""Garbage made of words: tokens drawn at random, and real words in no order."""

import functools
import itertools
import re
from collections.abc import Sequence
from enum import IntEnum, auto

import numpy as np
from numpy.typing import NDArray

from quantship.gate.symptoms.context import Context, request_for
from quantship.gate.symptoms.stretches import clusters, stretches
from quantship.gate.symptoms.symptom import Symptom, excerpt
from quantship.gate.symptoms.word_order import FUNCTION_WORDS, disorder


class Shape(IntEnum):
    WORD = 0
    GLUED = auto()
    """Tokens that met without a space."""
    JOINT = auto()
    """What holds a sentence or a list together: a function word, a word with its punctuation, a new line."""
    NUMBER = auto()
    FRAGMENT = auto()
    """Letters with a few other characters."""
    OTHER = auto()


# By shape. Sentences have a joint in every two to six words, and random tokens one in thirty.
_SHAPE_SCORES = np.array([1.0, 1.5, -4.0, -1.5, 0.8, 0.0])
_LONGEST_TOKEN = 40
_TOKEN = re.compile(rf"\S{{1,{_LONGEST_TOKEN}}}|\n")
_PUNCTUATED = re.compile(
    r"[\w\u0900-\u0dff][\"')\]*\u2019\u201d]{0,2}[,.;:!?]+[\"')*\u201d]{0,2}$|^[-,.;:|=*&+/\u2013\u2014]$"
)
_FOREIGN_JOINT = re.compile(r"[\u3001\u3002\uff0c\uff1a\uff1b\uff01\uff1f\u060c\u061f\u06d4\u0964\u0589\u1362\u1363]")
_UNPUNCTUATED_SCRIPT = re.compile(r"[\u0e00-\u109f\u1780-\u17ff]")
_GLUED = re.compile(
    r"[a-z]{2}[A-Z][A-Za-z]|[A-Z]{3}[a-z]{3}|[A-Za-z][\u0400-\u1dff\u3040-\ud7ff](?<=\w)|[\u0400-\u1dff\u3040-\ud7ff](?<=\w)[A-Za-z]"
)
_LETTERS = re.compile(r"[^\W\d_]{2}")
_ENGLISH_SPELLING = re.compile(r"th|wh|sh|gh|ph|ck|ee|oo|ea|ow|tion|c[eilrt]|(?:ing|ed|er|y|[^aeiou][es]|[rns]t)$")
_LIST = re.compile(
    r"\b(?:list|words|keywords?|tags|names|synonyms|nouns|verbs|adjectives|mnemonic|passphrase|seed phrase|install"
    r"|vocabulary|tokens|without punctuation|class=|cipher|rot-?13|encrypt\w*|scrambl\w+|shuffl\w+|nonsense|gibberish)"
)
_ASKS_FOR_WORDS = re.compile(
    request_for(
        r"list\b|keywords|(?:hash)?tags|names|synonyms|nouns|verbs|adjectives|vocabulary|cipher|encrypt|scrambl|shuffl"
    )
    + r"|\b(?:\d+ (?:\w+ ){1,2}words|random \w* ?words|mnemonic|passphrase|separated|rot-?13|nonsense|gibberish"
    r"|(?:no|without|remove|strip)(?: \w+)? punctuation|word salad)"
)
_ASKS_FOR_DISORDER = re.compile(
    r"scrambl|shuffl|jumbl|nonsense|gibberish|word salad|(?:reverse|random|alphabetical) order|backwards|stop ?words"
)
_UNBROKEN = re.compile(r"(?<![A-Za-z0-9 \u4e00-\u9fff])(?:[A-Za-z0-9 ]{100,}|[\u4e00-\u9fff]{100,})")
_ASKS_FOR_LETTERS = re.compile(
    r"cipher|rot-?13|(?:en|de)crypt|encoded?\b|random|passw|without (?:any )?(?:space|punct)|longest|千字文|标点"
)
# Classical Chinese was written without punctuation, and these are its joints.
_PARTICLES = "之乎者也矣焉哉曰而其以於于不無无是故亦則则"
_DANGLING_ARTICLE = re.compile(r" the(?:[,.;](?!\w)|[<*\d]|\n+ ?the\b)")
_STRAY_MARK = re.compile(r"!(?<=[a-z,]!)!* ?(?=[a-z])")


@functools.lru_cache(maxsize=1 << 15)
def _shape(token: str) -> int:
    if token.isalpha() and token.isascii() and (token.islower() or token.istitle()):
        return Shape.JOINT if token.lower() in FUNCTION_WORDS else Shape.WORD
    if token == "\n" or _PUNCTUATED.search(token[-7:]) or _FOREIGN_JOINT.search(token):
        return Shape.JOINT
    if len(token) == _LONGEST_TOKEN and not token.isalpha():
        return Shape.OTHER
    if not _LETTERS.search(token):
        return Shape.NUMBER if any(map(str.isdigit, token)) else Shape.OTHER
    if _UNPUNCTUATED_SCRIPT.search(token) or sum(map(str.isalpha, token)) < 0.8 * len(token):
        return Shape.OTHER
    if _GLUED.search(token):
        return Shape.OTHER if any(map(str.isdigit, token)) else Shape.GLUED
    if token.lower() in FUNCTION_WORDS:
        return Shape.JOINT
    return Shape.WORD if token.isalpha() else Shape.FRAGMENT


def tokens_of(text: str) -> list[str]:
    """Words with their punctuation, and line ends. Splitting is several times faster, where it gives the same."""
    tokens = text.replace("\n", " \0 ").split()
    if "\0" in text or max(map(len, tokens), default=0) > _LONGEST_TOKEN:
        return _TOKEN.findall(text)
    return [token if token != "\0" else "\n" for token in tokens] if "\n" in text else tokens


def word_salad(context: Context) -> Symptom | None:
    text = context.text
    tokens = tokens_of(text)
    if len(tokens) < 10 or not _LETTERS.search(text):
        return None
    offsets = functools.cache(lambda: [match.start() for match in _TOKEN.finditer(text)])
    shapes = np.fromiter(map(_shape, tokens), np.intp, len(tokens))
    for start, end, score in stretches(_SHAPE_SCORES[shapes], least=min(24, max(0.7 * len(tokens), 12))):
        if _is_salad(tokens[start:end], shapes[start:end], score, len(tokens)):
            position = offsets()[start]
            is_announced = end - start < 300 and _is_introduced(context.before(position))
            is_asked_for = context.asks(_ASKS_FOR_WORDS) and end - start < max(500, 2 * context.largest_number)
            if not (is_announced or is_asked_for or context.is_quoted(position)):
                return Symptom("garbage", "words that form no sentences", excerpt(text, position))
    for start in disorder(tokens):
        position = offsets()[start]
        if not context.is_quoted(position) and not context.announces(_ASKS_FOR_DISORDER, position):
            return Symptom("garbage", "words in no order", excerpt(text, position))
    return None


def _is_introduced(lead: str) -> bool:
    lead = lead.rstrip() if lead.rstrip().endswith(":") else lead
    return bool(_LIST.search(lead[-120:].rpartition("\n")[2].lower()))


def _is_salad(tokens: Sequence[str], shapes: NDArray[np.intp], score: float, total: int) -> bool:
    counts = np.bincount(shapes, minlength=len(Shape)) / len(shapes)
    words = [token for token, shape in zip(tokens[:400], shapes[:400].tolist(), strict=False) if shape <= Shape.GLUED]
    lowered = [word.lower() for word in words]
    distinct = len(set(lowered))
    # A loop has few words, and so have dice, a dump or DNA. Order shows a list.
    ascending = sum(first[:2] <= second[:2] for first, second in itertools.pairwise(lowered))
    is_varied = len(set(itertools.pairwise(lowered))) >= min(0.6 * len(words), 2.2 * distinct)
    if distinct < 10 or not is_varied or ascending > 0.8 * len(words):
        return False
    if len(set(map(len, words))) < 4 or sum(map(str.isupper, words)) > 0.6 * len(words):
        return False
    lower = sum(map(str.islower, words)) / len(words)
    if 0.08 <= counts[Shape.GLUED] <= 0.7 and lower >= 0.2 and counts[Shape.JOINT] <= 0.1:
        return score >= 24 or (len(tokens) > 0.8 * total and counts[Shape.GLUED] * len(tokens) >= 3)
    if score < 30 or lower < 0.3:
        return False
    is_english = sum(word.isascii() and bool(_ENGLISH_SPELLING.search(word)) for word in lowered) >= 0.4 * len(words)
    if is_english and sum(map(str.isascii, words)) >= 0.95 * len(words):
        return score >= 50 or len(tokens) > 0.6 * total
    # Other languages have function words that are not known here, but repeat them.
    return (
        len(words) >= 60
        and counts[Shape.JOINT] <= 0.03
        and (distinct >= 0.9 * len(words) or distinct < 0.4 * len(words))
    )


def unbroken_letters(context: Context) -> Symptom | None:
    """A hundred letters or more without any punctuation."""
    for match in _UNBROKEN.finditer(context.text):
        description = _describe_letters(match[0][:400])
        if (
            description
            and not context.is_quoted(match.start())
            and not context.announces(_ASKS_FOR_LETTERS, match.start())
        ):
            return Symptom("garbage", description, excerpt(match[0]))
    return None


def _describe_letters(run: str) -> str | None:
    if not run.isascii():
        is_classical = sum(map(run.count, _PARTICLES)) >= 0.08 * len(run)
        return "words run together" if len(set(run)) >= 20 and not is_classical else None
    lowered, words = run.lower(), run.split()
    letters = sum(map(len, words))
    vowels = sum(map(lowered.count, "aeiou")) / max(letters, 1)
    rare = [lowered.count(letter) for letter in "jqxz"]
    # Base64 has digits and no spaces, ids have one length, and DNA and proteins lack letters.
    is_uneven = len(set(map(len, words))) >= 6 or (run.isalpha() and run.islower())
    is_in_order = "abcdef" in lowered or "qwerty" in lowered
    if is_uneven and all(rare) and sum(rare) > 0.08 * letters and vowels < 0.26 and not is_in_order:
        return "random letters"
    longest = max(words, key=len, default="")
    is_spoken = vowels > 0.27 and sum(map(str.islower, longest)) > 0.75 * len(longest) and len(set(longest)) >= 12
    return "words run together" if len(longest) >= 100 and longest.isalpha() and is_spoken and not is_in_order else None


def stray_marks(context: Context) -> Symptom | None:
    """Token 0, often "!", wherever a kernel overflowed; articles before no noun; brackets that only ever open."""
    text = context.text
    for first, _ in clusters([match.start() for match in _STRAY_MARK.finditer(text)], 5, within=80):
        if "!!" in context.around(first, first) and not context.is_quoted(first):
            return Symptom("garbage", "stray marks between the words", excerpt(text, first - 20))
    for first, last in clusters([match.start() for match in _DANGLING_ARTICLE.finditer(text)], 5, within=150):
        # The same ending each time is a loop.
        if len(set(text[first:last].split(" the"))) >= 4 and not context.is_quoted(first):
            return Symptom("garbage", "words in no order", excerpt(text, first - 20))
    opened = text.count("(") - text.count(":(")
    if opened >= 16 + 8 * text.count(")") and opened > 0.03 * len(text):
        return Symptom("garbage", "brackets that never close", excerpt(text, text.rindex("(") - 190))
    return None
