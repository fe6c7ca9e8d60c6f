import pytest

from quantship.gate.answers import load_probes
from quantship.gate.behaviour import chance_of_at_least, judge_answers
from quantship.gate.report import Answer

GOOD = "That depends on the weather."
LOOP = "I went to the market and then I went home again. " * 10
FLOOD = "!" * 128
GARBAGE = "a\ufffd\ufffdb\ufffdc"


def answers(*texts, error=None):
    names = [name for name, probe in load_probes().items() if not probe.image]
    padded = [*texts, *[GOOD] * (len(names) - len(texts))]
    return [
        Answer(probe=name, prompt="?", text=text, tokens=len(text) // 4, finish_reason="stop", error=error)
        for name, text in zip(names, padded, strict=True)
    ]


def severities(own, baseline):
    return {finding.check: finding.severity for finding in judge_answers(own, baseline)}


def test_sound_answers_give_no_finding():
    assert severities(answers(), answers()) == {}


@pytest.mark.parametrize(
    ("own", "baseline", "expected"),
    [(6, 0, {"loop": "error"}), (2, 0, {"loop": "warning"}), (8, 8, {}), (9, 6, {"loop": "warning"}), (1, 5, {})],
)
def test_loops_count_against_the_baselines(own, baseline, expected):
    assert severities(answers(*[LOOP] * own), answers(*[LOOP] * baseline)) == expected


def test_a_baseline_may_loop():
    assert severities(answers(*[LOOP] * 16), None) == {"loop": "info"}


def test_one_flood_rejects_where_the_baseline_has_none():
    assert severities(answers(FLOOD), answers())["flood"] == "error"


def test_where_the_baseline_floods_too_the_rates_are_compared():
    assert severities(answers(GOOD, FLOOD), answers(FLOOD)) == {}
    assert severities(answers(*[FLOOD] * 7), answers(FLOOD))["flood"] == "error"


def test_two_new_empty_answers_reject():
    assert severities(answers(""), answers()) == {"empty": "warning"}
    assert severities(answers("", " "), answers()) == {"empty": "error"}


def test_a_baseline_that_mostly_floods_or_says_nothing_is_rejected():
    assert severities(answers(*[FLOOD] * 5), None)["flood"] == "error"
    assert severities(answers(*[""] * 9), None) == {"empty": "error"}


def test_garbage_is_never_excused():
    assert severities(answers(GARBAGE), answers(GARBAGE)) == {"garbage": "error"}
    assert severities(answers(GARBAGE), None) == {"garbage": "error"}


def test_a_refused_request_rejects():
    assert severities(answers(error="HTTP 500"), answers()) == {"answer": "error"}


def test_the_sign_test():
    assert chance_of_at_least(6, 0) == 1 / 64
    assert chance_of_at_least(8, 1) == 10 / 512
