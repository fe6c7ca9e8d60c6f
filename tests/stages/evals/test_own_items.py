import json

import pytest

from quantship.core.errors import InputError
from quantship.stages.evals.own_items import read_own_items

ITEM = {"query": "Which is a colour?", "choices": ["Tuesday", "grün"], "gold": 1}


@pytest.fixture
def read(tmp_path):
    def read(*rows, encoding="utf-8", newline="\n"):
        lines = (row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows)
        (tmp_path / "items.jsonl").write_bytes(newline.join(lines).encode(encoding))
        return read_own_items(tmp_path / "items.jsonl")

    return read


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same_items(read, encoding):
    assert read(ITEM, "", ITEM, encoding=encoding, newline="\r\n") == ("choice", [ITEM, ITEM])


@pytest.mark.parametrize("gold", [1.0, "1", "B", "b", "grün"])
def test_gold_may_be_a_position_a_letter_or_the_text(read, gold):
    assert read(ITEM | {"gold": gold, "id": 7, "answer": None}).rows == [ITEM]


def test_a_worked_solution_is_cut_to_its_result(read):
    assert read({"question": "2+2?", "answer": "2 and 2\n#### 4"}, {"query": "Half?", "answer": [0.5, "1/2"]}) == (
        "question",
        [
            {"question": "2+2?", "solution": "2 and 2\n#### 4", "answers": ["4"]},
            {"question": "Half?", "solution": "0.5", "answers": ["0.5", "1/2"]},
        ],
    )


def test_one_space_comes_between_a_context_and_its_continuation(read):
    assert read({"context": "To be ", "continuation": " not"}).rows == [{"context": "To be", "continuation": "not"}]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ITEM | {"gold": 2}, "gold 2 is none of the 2 choices"),
        (ITEM | {"gold": -1}, "gold -1 is none"),
        (ITEM | {"gold": True}, "gold true is none"),
        (ITEM | {"choices": ["1", "2"], "gold": "1"}, "can mean two of the choices"),
        (ITEM | {"choices": "a, b"}, "not a list of two or more"),
        (ITEM | {"choices": ["a", " "]}, "a choice is empty"),
        ({"choices": ["a", "b"], "gold": 0}, "has no `query`"),
        ({"question": "Why?", "answer": "So."}, "another kind of item"),
        ('{"query": "\\ud83d", "choices": ["a", "b"], "gold": 0}', "surrogate"),
        ('"text"', "not a JSON object"),
    ],
)
def test_a_bad_item_is_reported_with_its_line(read, row, message):
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        read(ITEM, row)


def test_an_empty_file_is_refused(read):
    with pytest.raises(InputError, match="has no items"):
        read("")
