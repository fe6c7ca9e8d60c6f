"""The little of English grammar that tells shuffled words from sentences: which classes of words follow which."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from quantship.gate.symptoms.stretches import Scores, stretches
from quantship.gate.symptoms.word_pairs import WORD_PAIRS

# A class is named after its first word.
_FUNCTION_CLASSES = (
    "the",
    "a an",
    "its their your our my his every",
    "this these those her each some any all both no",
    "of",
    "to",
    "with from into at for during between among without against",
    "in on by about over through after before under",
    "as like than",
    "and or",
    "but so then however",
    "is was",
    "are were",
    "has have had",
    "be been being",
    "can could would should must will may might cannot",
    "do does did don't doesn't didn't",
    "they we he she I",
    "it you there",
    "them him us me itself",
    "which who",
    "because although if when while where how what why until since",
    "that",
    "not never also just only still often always",
    "up out down off back away",
    "more most very too",
    "one two three four many several few other first same such",
    "make take get give use see find keep know go need want let try add",
    "The A An This These Its His Their Each",
    "It They He She We You There",
    "In On At For But If When However After As",
)
_ENDINGS = {
    "-ing": ("ing",),
    "-ed": ("ed",),
    "-ly": ("ly",),
    "-tion": ("ion", "ment", "ity", "ness", "nce"),
    "-al": ("al", "ous", "ive", "ful", "ble", "ic"),
    "-s": ("s",),
}
CLASSES = ("other", "word", "Word", "0", *_ENDINGS, ".", ",", *(words.split()[0] for words in _FUNCTION_CLASSES))
_OTHER, _WORD, _NAME, _NUMBER = range(4)
_STOP, _COMMA = CLASSES.index("."), CLASSES.index(",")
_CLASS_OF = {word: CLASSES.index(words.split()[0]) for words in _FUNCTION_CLASSES for word in words.split()}
_MARKS = {".": _STOP, "?": _STOP, "!": _STOP, ",": _COMMA, ";": _COMMA}

# Enough of some other languages to see that their sentences have joints.
_OTHER_FUNCTION_WORDS = """der die das und ist den von zu mit ein eine nicht sich auf für im dem des het een van en dat
op te voor niet zijn le la les de du et un une est que qui pour dans pas sur au el los las y es por con para del se o e
da em um não il di che per non och att som är av og er til på det ja yang dan ng na ang wa ya"""
# A broken model can lean on these as on any other word.
_LOOSE_WORDS = {"over", "about", "through", "under", "like", "then", "so", "no", "all", "both"}
_LOOSE_CLASSES = {CLASSES.index(name) for name in ("not", "up", "more", "one", "make")}
FUNCTION_WORDS = frozenset(
    [word.lower() for word, number in _CLASS_OF.items() if number not in _LOOSE_CLASSES and word not in _LOOSE_WORDS]
    + _OTHER_FUNCTION_WORDS.split()
)

# In `WORD_PAIRS`, the digit 4 is even odds, and each step is this much of their logarithm.
EVEN_ODDS, ODDS_STEP = 4, 0.7
_LEAST_EVIDENCE = 18.0
_SLIP = 2.0
_FEWEST_SLIPS = 4


@functools.lru_cache(maxsize=1 << 15)
def _classes(token: str) -> int:
    """The word's class, and in the next byte that of the punctuation after it."""
    mark = _MARKS.get(token[-1], 0)
    word = token[:-1] if mark else token
    if not word:
        return mark
    if word in _CLASS_OF:
        return _CLASS_OF[word] | mark << 8
    if not (word.isascii() and word.isalpha()):
        return (_NUMBER if word.isdecimal() else _OTHER) | mark << 8
    if not word.islower():
        return _NAME | mark << 8
    return next((CLASSES.index(name) for name, ends in _ENDINGS.items() if word.endswith(ends)), _WORD) | mark << 8


def word_classes(tokens: Sequence[str]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each token's class, and the class of its punctuation or 0."""
    codes = np.fromiter(map(_classes, tokens), np.intp, len(tokens))
    return codes & 255, codes >> 8


@functools.cache
def _pair_scores() -> Scores:
    scores: Scores = (np.array([list(map(int, WORD_PAIRS[name])) for name in CLASSES]) - EVEN_ODDS) * ODDS_STEP
    # Code and other languages consist of pairs without a function word, so those prove nothing.
    scores[: _COMMA + 1, : _COMMA + 1] = scores[: _COMMA + 1, : _COMMA + 1].clip(max=0)
    scores[_OTHER, :] = scores[:, _OTHER] = 0
    return scores - 0.05


def disorder(tokens: Sequence[str]) -> Iterator[int]:
    """Where stretches of words in no order begin."""
    classes, marks = word_classes(tokens)
    table = _pair_scores()
    leaders = np.where(marks, marks, classes)[:-1]
    # Shuffled words keep their punctuation, so it is no sign of order.
    scores = table[leaders, classes[1:]] + np.maximum(table[classes, marks][1:], 0)
    # A list of function words has a comma after each, and is no sentence.
    scores[(leaders == _COMMA) & (marks[1:] == _COMMA)] = -0.3
    # A short answer has less to give, and fewer places to be unlucky in.
    least = min(_LEAST_EVIDENCE, 9 + len(tokens) / 16)
    for start, end, _ in stretches(scores, least):
        # One slip made again and again is a loop or a habit.
        at = start + np.flatnonzero(scores[start:end] >= _SLIP)
        slips = set(zip(leaders[at].tolist(), classes[at + 1].tolist(), strict=True))
        words = tokens[start:end]
        is_sorted = sum(map(str.__le__, words, words[1:])) > 0.8 * len(words)
        if len(slips) >= _FEWEST_SLIPS and not is_sorted:
            yield start
