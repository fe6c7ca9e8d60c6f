"""Keeps text from models and source cards from becoming markup."""

import functools
import re
import shlex
from collections.abc import Iterable
from typing import Any

import jinja2

# Beside Markdown's own marks: what the Hub would take for a link, a mention or a formula.
_MARKS = re.compile(r"[\\`*\[\]<>|#&~$@{}]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]|(?<=^\d)[.)](?= )", re.I)
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Markdown(str):
    """Markup of ours, which a template prints as it is."""


def escaped(value: object) -> Markdown:
    """As entities, which every renderer reads alike."""
    if isinstance(value, Markdown):
        return value
    return Markdown(_MARKS.sub(lambda mark: f"&#{ord(mark[0])};", _CONTROL.sub(" ", str(value)).strip()))


def shell_line(words: Iterable[object]) -> str:
    return shlex.join(_CONTROL.sub(" ", str(word)) for word in words)


def code_block(lines: Iterable[str]) -> Markdown:
    code = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return Markdown(f"{fence}sh\n{code}\n{fence}")


def render(template: str, **values: Any) -> str:
    return _environment(is_html=".html" in template).get_template(template).render(values)


@functools.cache
def _environment(*, is_html: bool) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("quantship.card"),
        autoescape=is_html,
        finalize=None if is_html else escaped,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
