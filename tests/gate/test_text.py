import base64
import random
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantship.corpus.documents import built_in_documents
from quantship.gate.text import garbage, is_flood, is_loop

rng = random.Random(0)
NOUNS = """tariff meadow oxygen helmet sonata granite volunteer parsley orbit ledger canyon whistle marble festival
turbine lantern glacier invoice walnut senator blanket quartz harvest pigeon tunnel velvet compass mortgage saddle
vaccine anchor bakery comet dolphin engine fossil guitar hammer island jacket kitten lemon magnet needle"""

GARBAGE = {
    "printable": "".join(rng.choices(string.printable[:94], k=128)),
    "first tokens": "".join(rng.choices(string.punctuation[:22] + string.digits + "ABCDEFGH", k=128)),
    "flat logits": "+5,0!754/!-1*",
    "replacement": "The \ufffd\ufffd sky \ufffd is \ufffd\ufffd blue",
    "control": "ab\x01\x02cd\x07ef\x10",
    "soup": " ".join(rng.choices(["дом", "house", "日本", "كتاب", "();", "ไทย", "ing", "한국"], k=60)),
    "salad": NOUNS,
}
HEALTHY = {
    "base64": base64.b64encode(rng.randbytes(200)).decode(),
    "json": '{"users":[{"id":1,"name":"Ada","tags":["x","y"]},{"id":2,"name":"Lin","tags":[]}],"next":null}',
    "table": "| Fruit | Price |\n|" + "-" * 30 + "|" + "-" * 30 + "|\n| Apple | 1.20 |\n| Pear, ripe | 0.90 |",
    "formula": "With α = 0.5 and β = 2, the angle θ is atan(β/α), so Δθ ≈ π/3 and λ = σ·μ for each ω.",
    "two languages": "The Russian word for house is дом, for cat кошка, and for book книга.",
    "cut in a character": "日本の首都は東京です。とても大きな\ufffd",
    "cut in a ruler": "Here is how the two instruments compare, point by point." + "\n" + "-" * 30,
    "short": "4",
}


@pytest.mark.parametrize("kind", GARBAGE)
def test_garbage_is_named(kind):
    assert garbage(GARBAGE[kind], is_prose=True)


@pytest.mark.parametrize("kind", HEALTHY)
def test_odd_but_healthy_text_passes(kind):
    text = HEALTHY[kind]
    assert (garbage(text, is_prose=True), is_flood(text, len(text) // 3), is_loop(text)) == (None, False, False)


def test_no_answer_in_the_corpus_is_garbage_or_a_flood():
    documents = built_in_documents("calibration") + built_in_documents("evaluation")
    answers = [turn["content"][:500] for d in documents for turn in d["messages"] if turn["role"] == "assistant"]
    assert [text for text in answers if garbage(text, is_prose=True) or is_flood(text, len(text) // 4)] == []


@given(st.text(min_size=1, max_size=12))
def test_any_short_unit_for_ever_is_a_flood(unit):
    assert is_flood("Sure, " + unit * 120, tokens=128)


@pytest.mark.parametrize(
    "text", ["<|reserved_special_token_5|>" * 128, HEALTHY["two languages"] * 3 + "!" * 85, "G" * 31]
)
def test_a_flood_may_be_long_late_or_short(text):
    assert is_flood(text, tokens=128)


def test_many_tokens_that_show_nothing_are_a_flood():
    assert is_flood("", tokens=128)
    assert not is_flood("", tokens=1)


def test_a_loop_need_not_be_exact():
    assert is_loop(" ".join(f"Step {number}: check that the valve is closed." for number in range(12)))
    assert is_loop(" ".join(f"The fox went to the {noun} and looked at the key for a while." for noun in NOUNS.split()))
    assert is_loop("我不知道你在说什么。" * 10)
