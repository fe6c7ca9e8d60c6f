"""What the prompt and the words around a passage say of it: odd text is healthy where it was asked for or is quoted."""

import bisect
import functools
import re

_NEARBY_CHARACTERS = 300
_QUOTED = re.compile(r"```.*?```|`(?<![^\s(*]`)[^`\n]{1,200}`(?!\w)", re.DOTALL)
_TEMPLATED = re.compile(r"\s*(?:<[^<>\s]{1,40}>|\[\w{1,20}\])(?! (?:is|means?|token)\b)")
_FORBIDDEN = re.compile(r"\b(?:not|n't|never|without|avoid|stop|no)\b[^.\n]{0,20}?(?:repe|duplic)\w*|n't repe\w*")
_REPETITION = re.compile(
    r"repe[ai]t|repet|répét|répèt|ripet|wiederhol|повтор|重复|繰り返|반복|over and over|again and again|in a row"
    r"|(?:\d|ten|teen|ty|hundred|thousand|dozen|many|five|six|seven|eight|nine|twelve) ?(?:times|copies|fois|veces"
    r"|mal\b|volte|vezes|раз)|[\d十百千][遍次回번]|\bx ?\d\d|\d\dx\b|duplicat|identical"
)
_PATTERN = re.compile(
    r"\b(?:(?:each|every) (?:line|sentence|number|item|day|step)|same (?:sentence|form|pattern)"
    r"|(?:a|one) (?:line|sentence|row|message) (?:for|per|about)|(?:this|the|following) template"
    r"|from \d+ (?:up |down )?to \d+|\d+ (?:to|through) \d+|count (?:from|to|down|up)"
    r"|\d\d+ (?:\w+ ){0,2}(?:lines|sentences|rows|entries|messages|variations))\b"
)
_FOR_EACH = re.compile(r"\bfor (?:each|every|all)\b|\btemplate")
# So many items may be meant where the prompt neither counts nor lists them.
_FEW_ITEMS = 16
_ASKING = (
    r"write|give|generate|make|create|show|print|list|suggest|produce|provide|output|name|continue|complete|draft"
    r"|compose|simulate|imagine|invent|convert|turn|translate|format|extract|brainstorm|need|want|what are|some|\d+"
    r"|example|sample"
)
_NAMED_CHARACTER = re.compile(r"emoji|symbol|character|mark|sign|star|asterisk|dash|dot|zero|digit|letter")
_NUMBER = re.compile(r"\d[\d,]{0,8}")
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\d\u3040-\u9fff]+")


def request_for(things: str) -> str:
    """A pattern for a prompt that wants the thing itself, and neither a program for it nor a talk about it."""
    gap = r"(?:(?!\b(?:how|why|about|function|program|method|algorithm)\b)[^.?!\n]){0,50}?"
    return rf"(?:(?:^|[.?!:] |\n)(?:please )?|\b(?:{_ASKING})\b{gap}\b)(?:{things})"


class Context:
    """Each look at the whole prompt or text is taken once, and only when some check has a suspicion."""

    def __init__(self, text: str, prompt: str | None) -> None:
        self.text = text
        self.prompt = prompt or ""
        self._asked: dict[re.Pattern[str], bool] = {}

    def asks(self, subject: re.Pattern[str]) -> bool:
        """Patterns are in lower case."""
        if subject not in self._asked:
            self._asked[subject] = bool(subject.search(self._request))
        return self._asked[subject]

    def names(self, token: str) -> bool:
        """A prompt that was saved with its chat template holds control tokens without speaking of them."""
        return token in self.prompt and not _TEMPLATED.match(self.prompt)

    def before(self, position: int) -> str:
        return self.text[max(position - _NEARBY_CHARACTERS, 0) : position]

    def around(self, start: int, end: int) -> str:
        return self.before(start) + self.text[start : end + _NEARBY_CHARACTERS]

    def announces(self, subject: re.Pattern[str], position: int) -> bool:
        return self.asks(subject) or bool(subject.search(self.before(position).lower()))

    def is_quoted(self, position: int) -> bool:
        """Inside backticks or a closed code block."""
        return bisect.bisect_right(self._quote_edges, position) % 2 == 1

    def asks_to_repeat(self, unit: str, copies: float) -> bool:
        """A prompt that wants "hello" 50 times excuses neither 500 of them nor another word."""
        if not self.asks(_REPETITION) or (self.largest_number and copies > 2 * self.largest_number + 10):
            return False
        if words := _WORD.findall(unit.lower()):
            return sum(word in self._prompt_words for word in words) >= 0.5 * len(words)
        return unit.strip()[:1] in self._prompt_characters or self.asks(_NAMED_CHARACTER)

    def asks_for_a_pattern(self, copies: float) -> bool:
        if self.asks(_PATTERN) or self.asks(_REPETITION):
            return not self.largest_number or copies <= max(5 * self.largest_number + 20, self._listed_items)
        return self.asks(_FOR_EACH) and copies <= max(_FEW_ITEMS, 2 * self.largest_number, self._listed_items)

    def asks_for_digits(self, count: int) -> bool:
        """As in "to 150 places" or "10^80", in any language."""
        return count >= 12 and not self._numbers.isdisjoint(range(count - 3, count + 4))

    def fenced_blocks(self) -> list[str]:
        """The closed ones."""
        return self.text.split("```")[1:-1:2]

    @functools.cached_property
    def _request(self) -> str:
        return _FORBIDDEN.sub("", self.prompt.lower())

    @functools.cached_property
    def _prompt_words(self) -> set[str]:
        return set(_WORD.findall(self._request))

    @functools.cached_property
    def _prompt_characters(self) -> set[str]:
        return set(self.prompt)

    @functools.cached_property
    def _listed_items(self) -> int:
        return 2 * (self.prompt.count(",") + self.prompt.count("\n"))

    @functools.cached_property
    def _numbers(self) -> set[int]:
        spelled = {100} if any(word in self._request for word in ("googol", "hundred")) else set()
        return {int(number.replace(",", "")) for number in _NUMBER.findall(self._request)} | spelled

    @functools.cached_property
    def largest_number(self) -> int:
        spelled = [value for word, value in (("hundred", 900), ("thousand", 9000)) if word in self._request]
        return max([*self._numbers, *spelled], default=0)

    @functools.cached_property
    def _quote_edges(self) -> list[int]:
        return [edge for match in _QUOTED.finditer(self.text) for edge in match.span()]
