"""A command line as its flags, each with its values."""

import re
from collections.abc import Iterable

_FLAG = re.compile(r"--?[A-Za-z]")


def split_options(words: Iterable[str]) -> list[tuple[str, ...]]:
    options: list[tuple[str, ...]] = []
    for word in words:
        if options and not _FLAG.match(word):
            options[-1] += (word,)
        else:
            options.append((word,))
    return options
