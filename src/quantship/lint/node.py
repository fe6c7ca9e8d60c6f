"""Walks YAML that may not fit its schema, so that one wrong key hides no other fault."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from quantship.recipe.load import KeyPath


@dataclass(frozen=True)
class Node:
    """What is absent, or of another kind than was asked for, reads as empty."""

    value: Any
    key: KeyPath = ()

    def __getitem__(self, name: str) -> "Node":
        return Node(self.value.get(name) if isinstance(self.value, dict) else None, (*self.key, name))

    def __bool__(self) -> bool:
        return self.value is not None

    @property
    def name(self) -> str:
        return self.key[-1]

    @property
    def text(self) -> str:
        if isinstance(self.value, bool):
            return str(self.value).lower()
        return str(self.value) if isinstance(self.value, str | int | float) else ""

    @property
    def children(self) -> list["Node"]:
        items = dict(enumerate(self.value)) if isinstance(self.value, list) else self.value
        return [Node(value, (*self.key, str(name))) for name, value in items.items()] if isinstance(items, dict) else []

    @property
    def names(self) -> list[str]:
        return [child.name for child in self.children]

    @property
    def texts(self) -> list[str]:
        return [child.text for child in self.children if child.text]

    def first(self, *names: str) -> "Node":
        return next(filter(None, map(self.__getitem__, names)), Node(None, self.key))

    def descendants(self) -> Iterator["Node"]:
        for child in self.children:
            yield child
            yield from child.descendants()
