"""Tells broken text from healthy text. Every check is linear in the text's length."""

import itertools
import re
import string
import unicodedata
from collections import Counter

# Chinese, Japanese and Thai have no spaces: there, a character stands for a word.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]|[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]+")
_EAST_ASIAN = {"HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC", "HANGUL"}
_LONGEST_FLOOD_UNIT = 64
_FLOOD_REPEATS = 16
_FINAL_REPEATS = 24
_RULER_CHARACTERS = "-=_*#\u2500\u2550 \t\n"
_INVISIBLE_TOKENS = 16
_LOOP_WORDS = 4
_LOOP_SHARE = 0.5


def garbage(text: str, is_prose: bool) -> str | None:
    """Names the kind of garbage. `is_prose` says that the prompt asked for sentences."""
    # The token limit can cut the last character in two.
    text = text.strip().rstrip("\ufffd") or text.strip()
    unreadable = sum(c == "\ufffd" or (unicodedata.category(c) in ("Cc", "Co") and not c.isspace()) for c in text)
    if unreadable >= 3 and unreadable >= 0.02 * len(text):
        return "unreadable characters"
    if _is_script_soup(text):
        return "a soup of scripts"
    if _is_random_characters(text) or (is_prose and _is_mostly_symbols(text)):
        return "random characters"
    if is_prose and _is_word_salad(text):
        return "words in no order"
    return None


def _is_script_soup(text: str) -> bool:
    names = (unicodedata.name(c, "?").split()[0] for c in unicodedata.normalize("NFKC", text) if c.isalpha())
    runs = [script for script, _ in itertools.groupby("CJK" if name in _EAST_ASIAN else name for name in names)]
    # Greek letters are also the symbols of formulas.
    scripts = Counter(script for script in runs if script != "GREEK")
    return len(scripts) >= 3 and scripts.total() - max(scripts.values()) >= 8 and len(text) < 30 * len(runs)


def _is_random_characters(text: str) -> bool:
    if len(text) < 48 or sum(map(str.isascii, text)) < 0.8 * len(text):
        return False
    sample = text[:400]
    symbols = [c for c in sample if not c.isalnum() and not c.isspace()]
    trigrams = {sample[start : start + 3] for start in range(len(sample) - 2)}
    is_unspaced = sum(map(str.isspace, sample)) < 0.05 * len(sample)
    has_no_pattern = len(trigrams) > 0.92 * len(sample)
    return is_unspaced and has_no_pattern and len(symbols) > 0.2 * len(sample) and len(set(symbols)) >= 12


def _is_mostly_symbols(text: str) -> bool:
    """Flat logits give a vocabulary's first tokens, which are punctuation and digits, and soon its stop token."""
    symbols = set(text) & set(string.punctuation)
    return len(text) >= 10 and len(symbols) >= 6 and sum(c.isalpha() or c.isspace() for c in text) < 0.25 * len(text)


def _is_word_salad(text: str) -> bool:
    """English, like any language in Latin letters, leans on a few short words. Random tokens never repeat."""
    words = [word for word in _WORD.findall(text.lower()) if word.isascii() and word.isalpha()]
    if len(words) < 40:
        return False
    short = sum(len(word) <= 3 for word in words)
    return len(set(words)) > 0.95 * len(words) and short < 0.2 * len(words)


def is_flood(text: str, tokens: int) -> bool:
    """One short unit fills most of the answer or all of its end, or many tokens left nothing to see."""
    visible = sum(not c.isspace() and unicodedata.category(c) != "Cf" for c in text)
    if tokens >= _INVISIBLE_TOKENS and visible < tokens / 8:
        return True
    for period in range(1, _LONGEST_FLOOD_UNIT + 1):
        matches = map(str.__eq__, text, text[period:])
        run = max((sum(group) for is_same, group in itertools.groupby(matches) if is_same), default=0)
        if run >= max(_FLOOD_REPEATS * period, 3 * _FLOOD_REPEATS, 0.6 * len(text)):
            return True
        # The token limit can fall inside a ruler or an indent.
        unit = text[-period:]
        if unit.strip(_RULER_CHARACTERS) and text.endswith(unit * _FINAL_REPEATS):
            return True
    return False


def is_loop(text: str) -> bool:
    """Most runs of four words were said before. Numbers count as one word, as loops often count."""
    words = _WORD.findall(re.sub(r"\d+", "0", text.lower()))
    runs = [tuple(words[start : start + _LOOP_WORDS]) for start in range(len(words) - _LOOP_WORDS + 1)]
    return len(runs) >= 24 and 1 - len(set(runs)) / len(runs) >= _LOOP_SHARE
