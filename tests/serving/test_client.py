"""The client against well-behaved and broken servers on the loopback."""

import json
import os
import signal
import threading
from contextlib import ExitStack
from functools import partial
from itertools import repeat

import httpx
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from quantship.engines.llama_cpp.server import LlamaServer
from quantship.engines.vllm.server import VllmServer
from quantship.serving import client as client_module
from quantship.serving import stalls
from quantship.serving.client import Client, RequestRefusedError
from quantship.serving.dialect import GENERIC
from quantship.serving.launch import NO_REUSE
from quantship.serving.reply import BadAnswerError, PartialReply
from quantship.serving.stalls import Pace, Work
from tests.support.scripted_server import ScriptedServer, Turn, event

CHAT = "/v1/chat/completions"
FULL = Turn("It is\u2028sunny ☀", "Let me look.", [("weather", '{"city": "Oslo"}'), ("clock", "{}")])
HELLO = event({"choices": [{"delta": {"content": "Hello"}}]})


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr(client_module, "BUSY_PAUSES_SECONDS", (0, 0))
    with ExitStack() as stack:

        def start(script, dialect=GENERIC, timeout_s=60, is_computing=None, **options):
            server = stack.enter_context(ScriptedServer(script, **options))
            http = httpx.Client(base_url=server.url, timeout=timeout_s, limits=NO_REUSE, trust_env=False, verify=False)
            return server, Client(stack.enter_context(http), "scripted", dialect, is_computing)

        yield start


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(stalls, "STALL_FLOOR_SECONDS", 0.1)


def ask(client, prompt="Hi", **fields):
    return client.reply(CHAT, {"messages": [{"role": "user", "content": prompt}], "max_tokens": 50, **fields})


def prompt_of(body):
    return body["messages"][0]["content"]


@pytest.mark.parametrize("streams", [True, False])
def test_a_reply_is_the_same_streamed_or_whole(serve, streams):
    _, client = serve(lambda _: FULL, streams=streams)
    reply = ask(client)
    assert (reply.content, reply.reasoning, reply.error) == (FULL.content, FULL.reasoning, None)
    assert [tuple(call["function"].values()) for call in reply.tool_calls] == FULL.calls
    assert (reply.tokens, reply.finish_reason, reply.token_ids) == (10, "tool_calls", ())
    cut = ask(client, max_tokens=2)
    assert (cut.reasoning, cut.content, cut.finish_reason) == ("Let me ", "", "length")
    assert client.reply("/v1/completions", {"prompt": "Hi"}).content == FULL.content


@pytest.mark.parametrize("field", ["stream_options", "top_k"])
@pytest.mark.parametrize("is_named", [True, False])
def test_a_refused_field_is_dropped_and_remembered(serve, field, is_named):
    refusal = Turn(f"{field} is not allowed" if is_named else "No.", status=400)
    server, client = serve(lambda body: refusal if field in body else Turn("Yes"), usage=False)
    assert ask(client, top_k=5).content == "Yes"
    server.requests.clear()
    reply = ask(client, top_k=5)
    assert (reply.content, reply.tokens, len(server.requests)) == ("Yes", None, 1)


@pytest.mark.parametrize("status", [400, 500])
def test_a_failed_stream_is_not_asked_again_unstreamed(serve, status):
    _, client = serve(lambda body: Turn("stream is broken", status=status) if "stream" in body else Turn("Yes"))
    assert ask(client).status == status


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize(
    ("reason", "is_sound"),
    [("abort", False), ("error", False), ("content_filter", False), ("eos_token", True), ("MAX_TOKENS", True)],
)
def test_only_a_stop_a_tool_call_or_the_token_limit_is_a_normal_ending(serve, streams, reason, is_sound):
    reply = ask(serve(lambda _: Turn("Yes", finish_reason=reason), streams=streams)[1])
    assert (reply.content, reply.error is None) == ("Yes", is_sound)


def test_a_later_stop_does_not_hide_an_abort(serve):
    endings = [event({"choices": [{"delta": {}, "finish_reason": reason}]}) for reason in ("abort", "stop")]
    assert "abort" in ask(serve(lambda _: Turn(raw=[HELLO, *endings]))[1]).error


def test_an_unrelated_refusal_drops_no_field(serve):
    server, client = serve(lambda body: Turn("Too long", status=400) if prompt_of(body) == "long" else Turn("Yes"))
    refused = ask(client, "long", seed=1)
    assert (refused.error, refused.status) == ("HTTP 400: Too long", 400)
    ask(client, seed=1)
    assert server.requests[-1].keys() >= {"stream", "stream_options", "seed"}


def test_an_intermittent_failure_is_not_hidden_by_a_retry(serve):
    turns = iter([Turn("Yes"), Turn("The stream broke", status=500), Turn("Yes")])
    _, client = serve(lambda _: next(turns))
    assert [ask(client).status for _ in range(3)] == [None, 500, None]


@pytest.mark.parametrize(("refusals", "status"), [(2, None), (3, 429)])
def test_a_busy_server_is_asked_again_a_few_times(serve, refusals, status):
    turns = iter([*[Turn("Later", status=429)] * refusals, Turn("Yes")])
    assert ask(serve(lambda _: next(turns))[1]).status == status


@pytest.mark.parametrize(
    ("dialect", "extra"),
    [
        (GENERIC, {"stream", "stream_options"}),
        (VllmServer.dialect, {"stream", "stream_options", "return_token_ids"}),
        (LlamaServer.dialect, {"verbose", "return_tokens", "response_fields"}),
    ],
)
def test_an_engine_gets_only_its_own_fields(serve, dialect, extra):
    server, client = serve(lambda _: Turn("Yes"), dialect)
    ask(client)
    assert server.requests[0].keys() == {"model", "messages", "max_tokens", *extra}


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        (b"", "broke off"),
        (b"data: {not json\n\n", "malformed: {not json"),
        (event({"choices": [{"delta": {"content": 5}}]}), "malformed"),
        (event({"error": {"message": "engine dead", "code": 500}}), "error: engine dead"),
        (b'error: {"message": "not a field of an event stream"}\n\n', "broke off"),
    ],
)
def test_a_broken_stream_keeps_the_partial_text(serve, ending, error):
    reply = ask(serve(lambda _: Turn(raw=[HELLO, ending]))[1])
    assert reply.content == "Hello"
    assert error in reply.error
    assert not reply.stalled


@pytest.mark.parametrize("body", [b"", b"<html>Welcome</html>", b"{}", b"[1]", b"data: [DONE]\n\n"])
def test_a_body_that_is_not_a_completion_is_an_error(serve, body):
    assert ask(serve(lambda _: Turn(raw=[body]))[1]).error


def test_a_stream_may_be_cut_anywhere_and_have_invisible_tokens(serve):
    choices = [{"delta": {"content": "é☀"}, "token_ids": [7]}, {"delta": {}, "token_ids": [0], "finish_reason": "stop"}]
    stream = b": ping\r\n\r\n" + b"".join(event({"choices": [choice]}) for choice in choices).replace(b"\n", b"\r\n")
    reply = ask(serve(lambda _: Turn(raw=[bytes([byte]) for byte in stream]), word_s=1e-4)[1])
    assert (reply.content, reply.token_ids, reply.tokens, reply.error) == ("é☀", (7, 0), 2, None)


def test_the_last_event_needs_no_blank_line_and_data_may_span_lines(serve):
    last = b'data: {"choices":\ndata: [{"delta": {}, "finish_reason": "stop"}]}'
    reply = ask(serve(lambda _: Turn(raw=[HELLO, last]))[1])
    assert (reply.content, reply.finish_reason, reply.error) == ("Hello", "stop", None)


def test_calls_without_index_or_id_are_told_apart():
    draft = PartialReply()
    for function in ({"name": "read", "arguments": "{"}, {"arguments": "}"}, {"name": "read", "arguments": {"a": 1}}):
        draft.add(json.dumps({"choices": [{"delta": {"tool_calls": [{"function": function}]}}]}))
    calls = draft.reply().tool_calls
    assert [tuple(call["function"].values()) for call in calls] == [("read", "{}"), ("read", '{"a": 1}')]
    assert len({call["id"] for call in calls}) == 2


_ANY = st.none() | st.integers() | st.floats() | st.sampled_from(["", "a", "\ud83d", [], [None], [{"text": 1}], {}])
_CALL = st.fixed_dictionaries({"index": _ANY, "function": _ANY | st.just({"name": "\ud83d", "arguments": None})})
_DELTA = st.fixed_dictionaries({}, optional={"content": _ANY, "reasoning": _ANY, "tool_calls": st.lists(_CALL)})
_CHOICE = st.fixed_dictionaries({"delta": _DELTA}, optional={"token_ids": st.lists(_ANY), "finish_reason": _ANY})


@given(st.fixed_dictionaries({"choices": st.lists(_CHOICE, max_size=1)}, optional={"usage": _ANY, "error": _ANY}))
@example({"choices": [{"delta": {}, "finish_reason": "\ud83d"}]})
def test_any_event_gives_an_error_or_a_reply_that_can_be_saved(body):
    draft = PartialReply()
    try:
        draft.add(json.dumps(body))
    except BadAnswerError as error:
        assert str(error).encode()
    assert json.dumps(vars(draft.reply()), ensure_ascii=False).encode()


def test_a_server_that_goes_idle_under_three_requests_has_stalled(serve, impatient):
    three = threading.Barrier(3)

    def script(body):
        if prompt_of(body) == "Hi":
            return Turn("word " * 50)
        three.wait()
        return Turn("So", hang=True)

    server, client = serve(script)
    assert not ask(client).error
    replies = client.run_concurrently([partial(ask, client, "Go", max_tokens=2)] * 3, 3)
    assert [(reply.stalled, reply.content) for reply in replies] == [(True, "So")] * 3
    assert "3 requests open; /health still answers OK" in replies[0].error
    assert ask(client).stalled
    assert len(server.requests) == 4


@pytest.mark.parametrize("ping", [b": ping\n\n", event({"choices": [{"delta": {"content": ""}}]})])
def test_pings_do_not_count_as_progress(serve, ping):
    _, client = serve(lambda _: Turn(raw=repeat(ping)), timeout_s=0.1, word_s=0.01, pages={"/health": None})
    assert "1 request open; it has no /health" in ask(client).error


def test_requests_that_queue_behind_one_slot_have_not_stalled(serve, impatient):
    _, client = serve(lambda _: Turn("word " * 10), slots=1, word_s=0.01, streams=False)
    assert [reply.error for reply in client.run_concurrently([partial(ask, client)] * 4, 4)] == [None] * 4


@pytest.mark.parametrize("sign", ["slots", "processor"])
def test_a_silent_server_that_is_seen_to_work_has_not_stalled(serve, impatient, sign):
    looks, enough = [], threading.Event()

    def look():
        looks.append(None)
        if len(looks) > 8:
            enough.set()
        return [{"id_task": 1, "next_token": [{"n_decoded": len(looks)}]}]

    options = {"dialect": LlamaServer.dialect, "pages": {"/slots": look}} if sign == "slots" else {"is_computing": look}
    _, client = serve(lambda body: Turn("word " * 50 if prompt_of(body) == "Hi" or enough.wait(30) else ""), **options)
    ask(client)
    assert ask(client, "Go", max_tokens=1).content == "word "


def test_an_answer_that_never_ends_is_cut_off(serve, impatient):
    _, client = serve(lambda _: Turn(raw=repeat(HELLO)), word_s=0.002)
    reply = ask(client, max_tokens=3)
    assert "past max_tokens (3)" in reply.error
    assert reply.content.startswith("HelloHello")
    assert not reply.stalled


@given(st.floats(0.005, 5), st.floats(1, 500), st.integers(1, 16500), st.integers(1, 4096), st.booleans())
def test_the_stall_timeout_allows_for_the_servers_measured_speed(decode_s, prefill_gain, prompt, output, was_cached):
    prefill_s, learnt = decode_s / prefill_gain, Pace()
    first_s = decode_s + (0 if was_cached else 30 * prefill_s)
    learnt.learn(30, first_s, 8, first_s + 7 * decode_s)
    one_s = (prompt * prefill_s + output * decode_s) * (1 + prompt / 4096)
    assert learnt.patience_s([Work(prompt, output, prompt + output)] * 4) > 4 * one_s


def test_run_concurrently_keeps_the_order_and_the_number_of_workers(serve):
    pair, most = threading.Barrier(2), []

    def script(body):
        pair.wait(30)
        most.append(server.in_flight)
        return Turn(prompt_of(body))

    server, client = serve(script)
    replies = client.run_concurrently([partial(ask, client, str(number)) for number in range(6)], 2)
    assert [reply.content for reply in replies] == list("012345")
    assert max(most) == 2


def test_ctrl_c_ends_run_concurrently_while_its_requests_hang(serve):
    def script(_):
        os.kill(os.getpid(), signal.SIGINT)
        return Turn(hang=True)

    def session():
        try:
            while True:
                ask(client)
        finally:
            ended.set()

    (server, client), ended = serve(script), threading.Event()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            client.run_concurrently([session] * 2, 1)
    finally:
        signal.signal(signal.SIGINT, before)
    assert ended.wait(30)
    assert len(server.requests) == 1


def test_an_error_with_the_status_200_is_a_refusal():
    answer = httpx.Response(200, json={"error": {"message": "EngineCore encountered an issue.", "code": 500}})
    http = httpx.Client(base_url="http://unused", transport=httpx.MockTransport(lambda _: answer))
    with http, pytest.raises(RequestRefusedError, match="EngineCore encountered"):
        Client(http, "scripted").post("/v1/completions", {})
