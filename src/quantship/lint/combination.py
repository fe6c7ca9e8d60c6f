"""One command that a recipe can produce, and where each of its parts is written."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from quantship.errors import Severity
from quantship.recipe.load import KeyPath


@dataclass(frozen=True)
class Option:
    """A flag with its values."""

    words: tuple[str, ...]
    key: KeyPath
    """The list of arguments that holds it."""
    json_keys: Mapping[str, KeyPath] = field(default_factory=dict)
    """For JSON that is put together from several places, where each of its keys is written."""
    has_placeholder: bool = False
    """A shell fills in its value."""


@dataclass(frozen=True)
class Variable:
    value: str
    key: KeyPath
    has_placeholder: bool = False


@dataclass(frozen=True)
class Excuse:
    """Why a name that this vLLM does not know may be right all the same."""

    severity: Severity
    reason: str


@dataclass(frozen=True)
class Combination:
    choices: Mapping[str, str]
    """What was chosen, such as {"variant": "NVFP4", "target": "h100"}."""
    options: tuple[Option, ...]
    env: Mapping[str, Variable]
    excuse: Excuse | None = None
    supplied: tuple[str, ...] = ()
    """Flags that someone else adds, so that a rule about them cannot be judged."""
