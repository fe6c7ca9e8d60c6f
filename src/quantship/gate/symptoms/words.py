"""A text's words as numbers, in any script, without a Python object for each."""

import functools
import unicodedata
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Thai, Japanese and Chinese have no spaces: there, a character stands for a word.
_UNSPACED = ((0x0E00, 0x0E7F), (0x3040, 0x30FF), (0x3400, 0x9FFF))
_LAST_CODE = 0xFFFF
_INDEX_BITS = np.uint64(28)


class Words(NamedTuple):
    starts: NDArray[np.intp]
    ends: NDArray[np.intp]
    hashes: NDArray[np.uint64]
    """The same in upper and in lower case."""

    def spelled(self, text: str, start: int, end: int) -> list[str]:
        return [text[a:b] for a, b in zip(self.starts[start:end].tolist(), self.ends[start:end].tolist(), strict=True)]


def code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


@functools.cache
def _tables() -> tuple[NDArray[np.uint8], NDArray[np.uint64]]:
    """For each character: 0 between words, 1 in a word, 2 for a word by itself; and a random number."""
    characters = list(map(chr, range(_LAST_CODE + 1)))
    kinds = np.array([unicodedata.category(character)[0] in "LMN" for character in characters], np.uint8)
    for first, last in _UNSPACED:
        kinds[first : last + 1] *= 2
    numbers = np.random.default_rng(0).integers(1 << 64, size=len(characters), dtype=np.uint64)
    return kinds, numbers[[ord(character.lower()[0]) for character in characters]]


def words_of(text: str) -> Words:
    kinds_of, numbers_of = _tables()
    codes = code_points(f" {text} ")
    kinds = kinds_of.take(codes, mode="clip")
    is_edge = kinds[:-1] * kinds[1:] != 1
    starts, ends = (is_edge & (kinds[1:] > 0)).nonzero()[0], (is_edge & (kinds[:-1] > 0)).nonzero()[0]
    # Each letter counts together with the next one, so that 12 and 21 differ.
    numbers = numbers_of.take(codes, mode="clip")
    totals = (numbers[:-1] * (numbers[1:] * ~is_edge + np.uint64(1))).cumsum()
    return Words(starts, ends, totals[ends] - totals[starts])


def recurs(hashes: NDArray[np.uint64], within: int) -> NDArray[np.bool_]:
    """Whether each hash came up at most `within` places before."""
    keys = hashes >> _INDEX_BITS << _INDEX_BITS | np.arange(len(hashes), dtype=np.uint64)
    keys.sort()
    is_repeat = np.zeros(len(hashes), np.bool_)
    is_repeat[keys[1:] & np.uint64((1 << int(_INDEX_BITS)) - 1)] = keys[1:] - keys[:-1] <= within
    return is_repeat
