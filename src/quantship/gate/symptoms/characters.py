"""Garbage that shows in the characters alone: unreadable or random ones, and mojibake."""

import functools
import re
import string

import numpy as np

from quantship.gate.symptoms.context import Context
from quantship.gate.symptoms.stretches import Scores, clusters, stretches
from quantship.gate.symptoms.symptom import Symptom, excerpt
from quantship.gate.symptoms.words import code_points

# Colour codes, bells, backspaces and form feeds belong to logs and manuals.
_UNREADABLE = re.compile(r"[\x00-\x06\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\uf8ff\ufffd](?<!\x1b(?=[\[\](]))")
# Icon fonts live in the private use area, and each icon stands alone.
_ICON = re.compile(r"(?<![\w\ue000-\uf8ff\ufffd])[\ue000-\uf8ff](?![\w\ue000-\uf8ff\ufffd])")
_ABOUT_ENCODINGS = re.compile(
    r"mojibake|replacement char|fffd|utf-?(?:8|16)|latin-?1|1252|8859|garbled|control char|charset|unicode"
    r"|(?:character|text|file|string|wrong|right|correct|double)[ -]encod|encoding (?:error|problem|issue|mismatch|bug)"
)
# UTF-8 read as Latin-1, as Windows-1252 or through the byte alphabet of a tokenizer.
_TRAILING = "[\x80-\xbf\u0122-\u0143" + bytes(range(0x80, 0xA0)).decode("cp1252", "ignore") + "]"
_MOJIBAKE = re.compile(f"[ÂÃÄÅÎÏÐÑ\xd7ØÙ]{_TRAILING}|[à-ï]{_TRAILING}{{2}}|ð{_TRAILING}{{3}}")

# What may follow each character in prose, code, data and formulas. a, A and 0 stand for their classes.
_AFTER_A_WORD = ".,:;)]}([_-/'\"=*+<>\\|^"
_OPERAND = "aA0(\\"
_FOLLOWERS = {
    "a": _AFTER_A_WORD + "!?{`$@&",
    "A": _AFTER_A_WORD + "a",
    "0": ".,:;)]}_-/'\"*+=%<|^\\$",
    "!": "a=([\"')",
    '"': "aA0,:;)]}>.{\\/<-%_",
    "#": "aA0!",
    "$": "aA0({\\.,",
    "%": "a,.)(",
    "&": "a",
    "'": "aA0,:;)]}.\\_",
    "(": _OPERAND + "\"')[{-_?!",
    ")": ".,:;]}{(*/+-=^[\\|$",
    "*": _OPERAND,
    "+": _OPERAND + "=-)[",
    ",": _OPERAND + "\"'[{-",
    "-": _OPERAND + ">=+|",
    ".": "aA0_\"')*\\/",
    "/": _OPERAND + ">*.",
    ":": "a0\"'/[{]-\\",
    ";": "a}",
    "<": "aA0/=!-",
    "=": _OPERAND + "\"'>[{-",
    ">": "aA0<=(",
    "?": 'a:")',
    "@": "a",
    "[": "aA0\"']{-^:\\",
    "\\": "aA\"'()[]{}.",
    "]": ",.:;)}([=+*{\\",
    "^": "a0{([\\",
    "_": "aA0{(.",
    "`": "aA,.",
    "{": "aA0\"'}\\-",
    "|": "a-:\\",
    "}": ",;.)]{\"'\\^_$=+",
    "~": "a/",
}
_SYMBOLS = frozenset(string.punctuation)
_ODD_PAIR = 3
_BRACKET = re.compile(r"[][(){}]")
_ASKS_FOR_NOISE = re.compile(
    r"random (?:\w+ ){0,2}(?:char|string|symbol)|regex|regular expr|(?:base|ascii|z|b)(?:85|91)|uuenc|obfusc|golf"
    r"|malbolge"
)
_KEY = re.compile(r"passw|secret|\bsalts?\b")
_LONGEST_KEY_LINE = 160
_FORMULA = re.compile(r"(?:=|[A-Z]{2,12}\()(?=.*(?:[A-Z]\$?\d|[A-Z]:\$?[A-Z]))(?:\w!|[\w$%&()*+,./:;<=>^ -])+")
_STRING = re.compile(r"\"[^\"]*\"|'[^']*'(?=!)")


def unreadable(context: Context) -> Symptom | None:
    # The token limit can cut the last character in two.
    text = context.text.rstrip()
    text = text[:-3] + text[-3:].rstrip("\ufffd") or text
    positions = [match.start() for match in _UNREADABLE.finditer(text)]
    is_most = len(positions) > 0.3 * len(text)
    positions = [position for position in positions if not _ICON.match(text, position)]
    for first, last in [(0, 0)] if is_most else clusters(positions, 3, within=150):
        # One lost character leaves up to four marks.
        is_one = last - first == 2 and len(positions) <= 4 and text[first] == "\ufffd"
        if is_most or not (is_one or _is_an_example(context, first, last)):
            return Symptom("garbage", "unreadable characters", excerpt(text, first - 40))
    return None


def mojibake(context: Context) -> Symptom | None:
    text = context.text
    if text.isascii():
        return None
    for first, last in clusters([match.start() for match in _MOJIBAKE.finditer(text)], 3, within=400):
        # Czech or Latvian can spell such a sequence, but among many other accents.
        others = _MOJIBAKE.sub("", text[max(first - 40, 0) : last + 4])
        if len(others) - len(others.encode("ascii", "ignore")) <= 3 and not _is_an_example(context, first, last):
            return Symptom("garbage", "text in the wrong encoding", excerpt(text, first - 40))
    return None


def _is_an_example(context: Context, first: int, last: int) -> bool:
    return context.asks(_ABOUT_ENCODINGS) or bool(_ABOUT_ENCODINGS.search(context.around(first, last).lower()))


@functools.cache
def _pair_scores() -> Scores:
    """By the two bytes."""
    members = {"a": string.ascii_lowercase, "A": string.ascii_uppercase, "0": string.digits}
    scores = np.full((256, 256), -1.0)
    scores[33:127, 33:127] = _ODD_PAIR
    for first, followers in _FOLLOWERS.items():
        seconds = "".join(members.get(second, second) for second in first + followers)
        scores[np.ix_(list(members.get(first, first).encode()), list(seconds.encode()))] = -1
    # The characters of ASCII in their order.
    scores[np.arange(255), np.arange(1, 256)] = -1
    return scores


def random_characters(context: Context) -> Symptom | None:
    text = context.text
    if sum(map(text.__contains__, _SYMBOLS)) < (4 if text == text.upper() else 11):
        return None
    # One byte for each character. Those beyond ASCII are no evidence.
    codes = np.minimum(code_points(text), 255)
    scores = _pair_scores()[codes[:-1], codes[1:]]
    is_all = scores.sum() > -0.1 * len(text) and _is_all_noise(text.strip()) and not _is_formula(text.strip())
    if is_all and not context.is_quoted(1) and not _is_meant(context, 0, len(text)):
        return Symptom("garbage", "random characters", excerpt(text))
    for start, end, score in stretches(scores, least=24):
        sample = text[start : min(end + 1, start + 400)]
        symbols = [character for character in sample if character in _SYMBOLS]
        triples = set(zip(sample, sample[1:], sample[2:], strict=False))
        is_noise = len(set(symbols)) >= 13 and len(symbols) > 0.18 * len(sample) and len(triples) > 0.85 * len(sample)
        # A key or a pattern is short, and has words around it.
        is_long = end - start >= 100 or (end - start >= 30 and end - start > 0.5 * len(text)) or end >= len(text) - 8
        # Dense code has odd pairs too, but not so many for so long.
        is_code = context.is_quoted(start + 1) and (end - start < 200 or score < 0.4 * (end - start))
        if is_noise and is_long and not is_code and not _is_meant(context, start, end):
            return Symptom("garbage", "random characters", excerpt(text, start))
    return None


def _is_formula(text: str) -> bool:
    """Of a spreadsheet."""
    bare = _STRING.sub("0", text[:500])
    return bool(_FORMULA.fullmatch(bare)) and not _unpaired(bare)


def _is_meant(context: Context, start: int, end: int) -> bool:
    """A password that is announced, or a pattern or formula, whose brackets pair up."""
    if context.announces(_ASKS_FOR_NOISE, max(start, 60)):
        return True
    longest = max(map(len, context.text[start:end].split("\n")))
    words = max(map(len, context.text[start:end].split()), default=0)
    is_short = words <= 40 or longest <= max(_LONGEST_KEY_LINE, 2 * context.largest_number)
    if is_short and context.announces(_KEY, max(start, 60)):
        return True
    line = context.before(start).rpartition("\n")[2] + context.text[start : start + 500].partition("\n")[0]
    # Among a vocabulary's first tokens there is one kind of bracket, which may pair up by chance.
    return len(_BRACKET.findall(line)) >= 4 and not _unpaired(line) and (len(line) < 32 or max(line) > "H")


def _unpaired(line: str) -> str:
    brackets = "".join(_BRACKET.findall(line))
    for _ in range(8):
        brackets = brackets.replace("()", "").replace("[]", "").replace("{}", "")
    return brackets


def _is_all_noise(text: str) -> bool:
    """Equal logits give a vocabulary's first tokens: symbols, digits and capitals, and soon its stop token."""
    sample = text[:400]
    symbols = [character for character in sample if character in _SYMBOLS]
    if text != text.upper():
        # Anything shorter could be a password.
        return len(text) > 40 and len(set(symbols)) >= 11 and len(symbols) > 0.2 * len(sample)
    if 7 <= len(text) <= 16 and max(text) <= "H" and " " not in text and (_unpaired(text) or text.count('"') % 2):
        return any(map(str.isalnum, text))
    is_varied = len(set(symbols)) >= min(5 + len(text) // 16, 10)
    is_mixed = 0.3 * len(sample) < len(symbols) < 0.92 * len(sample) and sample.count(" ") < 0.1 * len(sample)
    return len(text) >= 10 and is_varied and is_mixed and text.isascii()
