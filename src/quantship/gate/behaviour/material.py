"""Made-up text for probes: filler for long prompts, and a long file for an agent to read."""

import random
from collections.abc import Mapping

# Each is one token in common vocabularies, so a count of words and marks is close to the count of tokens.
_PEOPLE = "farmer teacher doctor pilot child nurse driver cook judge guard".split()  # noqa: SIM905
_DEEDS = "found sold moved painted cleaned bought carried opened fixed left".split()  # noqa: SIM905
_THINGS = "box chair boat clock door map coat lamp table book".split()  # noqa: SIM905
_PLACES = "river market bridge school station farm church park hill road".split()  # noqa: SIM905
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()  # noqa: SIM905
_FRAMES = (
    "On {day} the {person} {deed} a {thing} near the {place} .",
    "The {person} said that the old {thing} had been at the {place} since {day} .",
    "It rained all day , so the {person} stayed at the {place} and {deed} the {thing} .",
    "Nobody knew why a {person} had {deed} the {thing} .",
    "By {day} evening the {place} was quiet again .",
    "A young {person} came down from the {place} to ask about the {thing} .",
)
_FILE_LINES = 4000
_MOST_LINES_READ = 40


def filler(tokens: int) -> str:
    """A longer one begins with every shorter one, so that a server's prompt cache can spare that part."""
    rng = random.Random(0)
    pieces: list[str] = []
    while len(pieces) < tokens:
        slots = {"person": _PEOPLE, "deed": _DEEDS, "thing": _THINGS, "place": _PLACES, "day": _DAYS}
        pieces += rng.choice(_FRAMES).format(**{name: rng.choice(words) for name, words in slots.items()}).split()
    return " ".join(pieces).replace(" .", ".").replace(" ,", ",")


def read_lines(arguments: Mapping[str, object]) -> str:
    first = max(1, _number(arguments, ("start", "from", "offset"), 1))
    if first > _FILE_LINES:
        return f"The file ends at line {_FILE_LINES}."
    wanted = min(max(first, _number(arguments, ("end", "to"), _FILE_LINES)), _FILE_LINES)
    last = min(wanted, first + _MOST_LINES_READ - 1)
    lines = "\n".join(f"{number}: {_line(number)}" for number in range(first, last + 1))
    return f"{lines}\n(lines {first} to {last} of {_FILE_LINES})"


def _number(arguments: Mapping[str, object], prefixes: tuple[str, ...], default: int) -> int:
    values = (str(value) for name, value in arguments.items() if name.startswith(prefixes))
    return next((int(value) for value in values if value.isdecimal() and len(value) < 10), default)


def _line(number: int) -> str:
    function, row = divmod(number - 1, 4)
    rng = random.Random(function)
    thing, place = rng.choice(_THINGS), rng.choice(_PLACES)
    if function == 835:  # lines 3341 to 3344, which the shipped sessions ask about
        return ("def total_price(items, tax):", "    net = sum(items)", "    return net - net * tax", "")[row]
    body = (f"    rate = RATES['{place}']", f"    return count * rate + {rng.randrange(90)}", "")
    return (f"def {thing}_fee_{function}(count):", *body)[row]
