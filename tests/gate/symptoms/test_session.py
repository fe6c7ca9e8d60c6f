import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantship.corpus.documents import built_in_documents
from quantship.gate.symptoms.session import session_symptoms
from tests.gate.symptoms.samples import BROKEN, WORDS

TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"required": ["path"]}}}]
TESTS = ("run", {"command": "pytest"}, "1 failed")
LISTING = ("run", {"command": "ls"}, "a.py")


def agent(steps):
    messages = [{"role": "user", "content": "Mend the parser."}]
    for number, (name, arguments, result) in enumerate(steps):
        call = {"id": f"call_{number}", "function": {"name": name, "arguments": arguments}}
        messages.append({"role": "assistant", "content": "Let me have a look at that next.", "tool_calls": [call]})
        if result is not None:
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return messages


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def page(start, end):
    return "\n".join(f"{number}: x = {number}" for number in range(start, end))


def read(start, end, path="a.py"):
    return "read", json.dumps({"path": path, "start_line": start, "end_line": end}), page(start, end)


def kinds(messages, tools=None):
    return [symptom.kind for symptom in session_symptoms(messages, tools)]


STUCK = {
    "repeat": [TESTS] * 4,
    "no results saved": [(*TESTS[:2], None)] * 4,
    "cycle": [TESTS, LISTING] * 3,
    "drift": [read(3335 + 10 * n, 3550) for n in range(4)],
    "drift by offset": [("read", {"offset": 10 * n, "limit": 200}, "...") for n in range(5)],
    "drift without an end": [("read", {"offset": 10 * n}, page(10 * n, 10 * n + 200)) for n in range(5)],
    "drift in a command": [("run", {"command": f"sed -n '{n},3550p' a.py"}, None) for n in range(3335, 3385, 10)],
    "past the end": [("read", {"offset": 100 * n, "limit": 100}, "") for n in range(10)],
    "rewording": [("search", {"query": f"parser bug fix {word}"}, "No results.") for word in WORDS[:10]],
    "waiting for ever": [("status", {"job": 1}, "pending")] * 12,
}
WORKING = {
    "paging": [read(200 * n, 200 * n + 220) for n in range(12)],
    "same lines of other files": [read(1, 50, f"part{n}.py") for n in range(8)],
    "looking closer": [read(1, 500), read(100, 150), read(200, 250), read(300, 350), read(400, 450)],
    "a second look": [read(100 * n, 100 * n + 99) for n in range(4)] * 2,
    "retries": [("fetch", {}, "Error: timed out")] * 3 + [("fetch", {}, "hello")],
    "polling": [("status", {"job": 1}, f"{10 * n}% done") for n in range(10)],
    "waiting": [("status", {"job": 1}, "running")] * 5 + [("status", {"job": 1}, "done")],
    "edits and tests": [step for word in WORDS[:6] for step in (("edit", {"new": word}, "ok"), TESTS)],
    "many alike": [("delete", {"id": n}, "ok") for n in range(20)],
}


@pytest.mark.parametrize("name", STUCK)
def test_a_stuck_agent_is_caught(name):
    assert kinds(agent(STUCK[name])) == ["tool_loop"]


@pytest.mark.parametrize("name", WORKING)
def test_a_working_agent_passes_after_every_message(name):
    messages = agent(WORKING[name])
    assert [found for end in range(len(messages)) if (found := kinds(messages[: end + 1]))] == []


@given(st.integers(0, 5000), st.integers(50, 200), st.integers(1, 10))
def test_a_small_step_is_drift_and_a_whole_page_is_progress(start, size, step):
    assert kinds(agent([read(start + step * n, start + step * n + size) for n in range(5)])) == ["tool_loop"]
    assert kinds(agent([read(start + size * n, start + size * n + size) for n in range(5)])) == []


def test_a_new_request_may_need_the_same_call():
    messages = [message for word in WORDS[:5] for message in chat(f"I changed {word}.") + agent([TESTS])[1:]]
    assert kinds(messages) == []


def test_calls_in_raw_text_are_followed_too():
    call = '<tool_call>{"name": "read", "arguments": {"path": "a.py"}}</tool_call>'
    assert kinds(chat("Read it.", *[call, "x = 1"] * 4), TOOLS) == ["tool_loop"]


@pytest.mark.parametrize(
    ("name", "arguments", "fault"),
    [
        ("read", '{"path": "a.py"', "no JSON object"),
        ("read", "[1]", "no JSON object"),
        ("open", {"path": "a.py"}, "not offered"),
        ("read", "", "required path"),
    ],
)
def test_a_call_that_cannot_run_is_named(name, arguments, fault):
    (symptom,) = session_symptoms(agent([(name, arguments, None)]), TOOLS)
    assert symptom.kind == "tool_call"
    assert fault in symptom.description


def test_the_same_answer_is_a_fault_unless_the_question_is_the_same():
    answer = "The capital of France is Paris, on the Seine."
    assert kinds(chat("France?", answer, "And Spain?", answer, "No, Spain!", answer)) == ["repeat"]
    assert kinds(chat(*["What is the capital of France?", answer] * 3)) == []
    assert kinds(chat("Save a.", "Done.", "Save b.", "Done.", "Save c.", "Done.")) == []


def test_only_the_assistant_is_judged():
    noise = BROKEN["garbage"]["printable"]
    assert kinds(chat(noise, "That looks random.") + agent([("read", {}, noise)])) == []
    assert kinds(chat("Hello.", [{"type": "text", "text": noise}])) == ["garbage"]


def test_our_extra_keys_are_used_and_a_failed_request_is_skipped():
    turn = {"role": "assistant", "content": None}
    assert kinds([turn | {"error": "timed out"}]) == []
    assert kinds([turn | {"tokens": 200}]) == ["flood"]
    assert kinds([turn | {"reasoning_content": "First I add them", "finish_reason": "length"}]) == ["reasoning"]


def test_the_conversations_in_the_corpus_pass():
    documents = built_in_documents("evaluation")
    assert [document for document in documents if kinds(document["messages"], document.get("tools"))] == []
