import pytest

from quantship.stages.evals.scripts.matching import is_right


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("9 eggs at $2 make $18.", "18"),
        ("It costs 1,250.00 dollars", "$1250"),
        ("So \\boxed{70{,}000}, after 2 steps.", "70,000"),
        ("It falls to −4.", "-4"),
        ("Pages 3-7", "7"),
        ("About .5", "0.5"),
        ("#### 12\nI hope that 1 answer is enough.", "12"),
        ("That is 25%.", "25%"),
        ("The capital is **PARIS**.", "Paris."),
        ("It is New\nYork", "new york"),
        ("答案是北京。", "北京"),
        ("Use C++ for it", "c++"),
        ("\\boxed{\\text{18}} of 20", "18"),
        ("**Answer:** 9 * 2 = 18. I checked it 3 times.", "18"),
        ("The answer is clear.\nIt is 18.", "18"),
        ("A whale is a mammal, so (B).", "B"),
        ("A is right, and B is not.", "A"),
        ("c", "C"),
        ("No, although some say yes.", "no"),
    ],
)
def test_a_reply_with_the_answer_is_right(reply, answer):
    assert is_right(reply, ["something else", answer])


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("The answer is B. It is a mammal.", "A"),
        ("Yes. There is no doubt.", "no"),
        ("Paris or Rome? The answer is Rome.", "Paris"),
        ("18 less 2 is 16", "18"),
        ("It is 180", "18"),
        ("-4", "4"),
        ("I do not know", "no"),
        ("", "0"),
        ("Yes.", "."),
    ],
)
def test_any_other_reply_is_wrong(reply, answer):
    assert not is_right(reply, [answer])
