"""Garbage beyond ASCII: a soup of scripts, and Chinese characters drawn at random."""

import contextlib
import functools
import itertools
import re
import unicodedata
from collections import Counter

import numpy as np

from quantship.gate.symptoms.context import Context
from quantship.gate.symptoms.stretches import Scores, clusters, stretches
from quantship.gate.symptoms.symptom import Symptom, excerpt
from quantship.gate.symptoms.words import code_points

_EAST_ASIAN = {"HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC", "BOPOMOFO", "HALFWIDTH"}
# Greek letters are also the symbols of formulas.
_NO_SCRIPT = {"GREEK", "COMBINING", "MODIFIER", "VARIATION", "MATHEMATICAL", "MICRO", "DOUBLE-STRUCK", "SCRIPT"}
_LATIN = {"FULLWIDTH", "MASCULINE", "FEMININE"}
# In healthy text, punctuation or a new line sets most changes of script apart.
_BARE_CHANGE = re.compile(r"([^ .]) ?(?!\1)(?=[^ .])")
_LANGUAGES = re.compile(
    r"russian|chinese|japanese|korean|arabic|hindi|hebrew|thai\b|greek|mandarin|cyrillic|\b(?:in|is|and|or|the|means) "
)
_CODE_SCRAP = re.compile(r"[a-z]{2}\.?[A-Z][a-z]|(?<!\w)_[A-Z]{2}|[(){}\]]{2};|[)}\]]{3}|=\"\W")
_HAN = range(0x4E00, 0xA000)
_HAN_RUN = re.compile(r"[\u4e00-\u9fff]{4}")
_ABOUT_RARE_CHARACTERS = re.compile(
    r"生僻|罕[见見用]|[异異][体體]|部首|偏旁|難読|nôm|unicode|\b(?:rare|obscure|random)\b"
)


class _Scripts(dict[int, str]):
    """For `str.translate`: a letter becomes one character that stands for its script, and the rest a space or a dot."""

    def __init__(self) -> None:
        super().__init__({ord(" "): " "})
        self._codes: dict[str, str] = {}

    def __missing__(self, code: int) -> str:
        name = unicodedata.name(chr(code), "?").split()[0]
        if unicodedata.category(chr(code))[0] not in "LM" or name in _NO_SCRIPT:
            self[code] = "."
        else:
            script = "CJK" if name in _EAST_ASIAN else "LATIN" if name in _LATIN else name
            self[code] = self._codes.setdefault(script, chr(ord("A") + 200 + len(self._codes)))
        return self[code]


_SCRIPTS = _Scripts()


def script_soup(context: Context) -> Symptom | None:
    text = context.text
    if text.isascii():
        return None
    shape = text.translate(_SCRIPTS)
    if len(set(shape) - {" ", "."}) < 3:
        return None
    changes = [match.start() for match in _BARE_CHANGE.finditer(shape)]
    soups = itertools.chain(
        (span for span in clusters(changes, 12, within=300) if _keeps_changing(shape, *span)),
        (span for span in clusters(changes, 8, within=200) if _is_scraps(text, shape, *span)),
    )
    for first, last in soups:
        if len(_LANGUAGES.findall(text[first:last].lower())) < 3:
            return Symptom("garbage", "a soup of scripts", excerpt(text, first - 10))
    return None


def _keeps_changing(shape: str, first: int, last: int) -> bool:
    pairs = [(match[1], shape[match.end()], match[0]) for match in _BARE_CHANGE.finditer(shape, first, last + 3)]
    scripts = sorted(Counter(script for left, right, _ in pairs for script in (left, right)).values())
    glued = sum(len(joint) == 1 for _, _, joint in pairs)
    # Two languages may mix at will. A row of translations comes to each script once, and a soup comes back.
    return sum(scripts[:-2]) >= 3 and (glued >= 3 or scripts[-2] >= 5)


def _is_scraps(text: str, shape: str, first: int, last: int) -> bool:
    """Fewer changes are enough among four scripts and scraps of code."""
    letters = shape[first : last + 3].replace(" ", "").replace(".", "")
    visits = sorted(Counter(script for script, _ in itertools.groupby(letters)).values())
    scraps = set(_CODE_SCRAP.findall(text, max(first - 20, 0), last + 20))
    return len(visits) >= 4 and visits[-3] >= 2 and len(scraps) >= 3


@functools.cache
def _rarity() -> Scores:
    """By character. The everyday sets of China, Taiwan and Japan hold under half of Unicode's main block."""
    scores = np.full(_HAN.stop + 1, -0.3)
    scores[_HAN.start : _HAN.stop] = 1
    for codec, last in (("gb2312", b"\xf7\xfe"), ("big5", b"\xc6\x7e"), ("euc_jp", b"\xcf\xd3")):
        for code in _HAN:
            with contextlib.suppress(UnicodeEncodeError):
                spelled = chr(code).encode(codec)
                if len(spelled) == 2 and spelled <= last:
                    scores[code] = -0.7
    return scores


def rare_characters(context: Context) -> Symptom | None:
    text = context.text
    if text.isascii() or not _HAN_RUN.search(text):
        return None
    for start, end, _ in stretches(_rarity().take(code_points(text), mode="clip"), least=20):
        sample = text[start : min(end, start + 400)]
        # A table of characters is in order, and a list of them keeps to one radical.
        neighbours = sum(abs(ord(a) - ord(b)) < 300 for a, b in itertools.pairwise(sample))
        is_random = neighbours < 0.5 * len(sample) and len(set(sample)) > 0.6 * len(sample)
        if is_random and not context.announces(_ABOUT_RARE_CHARACTERS, start):
            return Symptom("garbage", "rare characters at random", excerpt(text, start))
    return None
