"""Reads a user's JSONL file of items, and converts them to the rows that lm-eval gets."""

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

from quantship.core.errors import InputError
from quantship.core.text_files import read_json_rows

Kind = Literal["choice", "question", "continuation"]
_FORMS = (
    'Write one item on each line, as {"query": ..., "choices": [...], "gold": 0}, '
    '{"question": ..., "answer": ...} or {"context": ..., "continuation": ...}.'
)
_GOLD = "Give the position of the right choice, counted from 0."
_FINAL_ANSWER = "####"  # GSM8K puts it between the worked solution and the result


class OwnItems(NamedTuple):
    kind: Kind
    rows: list[dict[str, Any]]


def read_own_items(path: Path) -> OwnItems:
    kind, rows = None, []
    for row in read_json_rows(path):
        if not isinstance(row.value, dict):
            raise InputError(f"{row.where} is not a JSON object.", _FORMS)
        # A table that was saved as JSON has null for its empty cells.
        item = _Item({key.strip().lower(): value for key, value in row.value.items() if value is not None}, row.where)
        if kind and item.kind != kind:
            raise InputError(
                f"{row.where} has the keys of another kind of item than the first line has.",
                f"Put each kind in a file of its own. {_FORMS}",
            )
        kind = item.kind
        rows.append(item.convert())
    if not kind:
        raise InputError(f"{path} has no items.", _FORMS)
    return OwnItems(kind, rows)


class _Item(NamedTuple):
    fields: dict[str, Any]
    where: str

    @property
    def kind(self) -> Kind:
        if "choices" in self.fields or "gold" in self.fields:
            return "choice"
        return "continuation" if "continuation" in self.fields else "question"

    def convert(self) -> dict[str, Any]:
        # lm-eval puts a space before a choice, and so does a continuation's task.
        if self.kind == "choice":
            choices = self._read_choices()
            query = self._read_text("query", "question").rstrip(" ")
            return {"query": query, "choices": choices, "gold": self._read_gold(choices)}
        if self.kind == "continuation":
            context, continuation = self._read_text("context", "query"), self._read_text("continuation")
            return {"context": context.rstrip(" "), "continuation": continuation.lstrip(" ")}
        question, given = self._read_text("question", "query"), self._read("answer", "expected")
        values = given if isinstance(given, list) and given else [given]
        solutions = [self._as_text(value, "the answer") for value in values]
        answers = [self._as_text(text.rpartition(_FINAL_ANSWER)[2].strip(), "the answer") for text in solutions]
        return {"question": question, "solution": solutions[0], "answers": answers}

    def _read(self, *keys: str) -> Any:
        for key in keys:
            if key in self.fields:
                return self.fields[key]
        raise InputError(f"{self.where} has no `{keys[0]}`.", _FORMS)

    def _read_text(self, *keys: str) -> str:
        return self._as_text(self._read(*keys), f"the {keys[0]}")

    def _as_text(self, value: object, noun: str) -> str:
        text = json.dumps(value) if isinstance(value, int | float) else value
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"{self.where}: {noun} is empty, or is not text.", _FORMS)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            cause = f"{self.where}: {noun} has half of a surrogate pair, such as \\ud83d."
            raise InputError(cause, "Complete the character, or remove it.") from error
        return text

    def _read_choices(self) -> list[str]:
        choices = self._read("choices")
        if not isinstance(choices, list) or len(choices) < 2:
            raise InputError(f"{self.where}: `choices` is not a list of two or more.", _FORMS)
        return [self._as_text(choice, "a choice").lstrip(" ") for choice in choices]

    def _read_gold(self, choices: list[str]) -> int:
        """Read a position, a letter, or the text of a choice."""
        gold, readings = self._read("gold", "answer"), set[int]()
        if isinstance(gold, str):
            text, stripped = gold.strip(), [choice.strip() for choice in choices]
            if text in stripped:
                readings.add(stripped.index(text))
            readings.update(n for n in range(len(choices)) if text.upper() in (str(n), chr(ord("A") + n)))
        elif not isinstance(gold, bool):
            readings.update(n for n in range(len(choices)) if n == gold)
        if len(readings) == 1:
            return readings.pop()
        problem = "can mean two of the choices" if readings else f"is none of the {len(choices)} choices"
        raise InputError(f"{self.where}: the gold {json.dumps(gold)[:60]} {problem}.", _GOLD)
