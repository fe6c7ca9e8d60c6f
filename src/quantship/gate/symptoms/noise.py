"""Garbage without letters: digits or punctuation drawn at random."""

import re
from collections import Counter

from quantship.gate.symptoms.context import Context
from quantship.gate.symptoms.symptom import Symptom, excerpt

_SHORTEST = 120
_ALPHABET = "0123456789 \n.,:;!?()'\"-"
_LETTERLESS = re.compile(f"[{re.escape(_ALPHABET)}]{{{_SHORTEST},}}")
_TO_ZEROS = bytes.maketrans(_ALPHABET.encode(), b"0" * len(_ALPHABET))
_DIGITS = re.compile(r"[0-9]+")
_NO_NUMBER = re.compile(r"(?<![\d.])(?:0\d+|\d+\.\d+\.\d+)")
_CLASH = re.compile(r",\.|\.,| [,.]")
_ASKS_FOR_MARKS = re.compile(r"\bart\b|\bdraw|ascii|punctuation|emoticon|smile|morse|random|nonsense|gibberish")


def random_digits_or_marks(context: Context) -> Symptom | None:
    # Many times faster than the search.
    if b"0" * _SHORTEST not in context.text.encode(errors="ignore").translate(_TO_ZEROS):
        return None
    for match in _LETTERLESS.finditer(context.text):
        sample = match[0][:600]
        if _is_random_digits(sample):
            description = "random digits"
        elif _is_random_marks(sample) and not context.is_quoted(match.start() + 4):
            description = "random punctuation"
        else:
            continue
        if not context.announces(_ASKS_FOR_MARKS, match.start()):
            return Symptom("garbage", description, excerpt(sample))
    return None


def _is_random_digits(sample: str) -> bool:
    """Data keeps to a few separators, and its dates, codes and addresses to a few lengths."""
    if sample.count(",") < 3 or len(set(_CLASH.findall(sample))) < 3:
        return False
    gaps = set(_DIGITS.split(sample))
    return len(gaps) >= 7 and len(set(map(len, _NO_NUMBER.findall(sample)))) >= 4


def _is_random_marks(sample: str) -> bool:
    """A drawing has strokes and wide gaps, and Morse code has three marks."""
    if len(_DIGITS.findall(sample, 0, 60)) > 2 or sample.count("  ") > 0.03 * len(sample):
        return False
    marks = "".join(sample.split())
    common = [mark for mark, count in Counter(marks).items() if count >= 0.05 * len(marks) and not mark.isdigit()]
    strokes = sum(map(str.__eq__, marks, marks[1:]))
    fours = {marks[start : start + 4] for start in range(min(len(marks), 100))}
    return len(marks) >= 80 and len(common) >= 4 and strokes < 0.35 * len(marks) and len(fours) >= 60
