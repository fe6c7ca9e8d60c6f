"""The benchmark's way to read streams: its times, and the connections that it must keep working."""

import base64
import datetime
import gzip
import ipaddress
import select
import signal
import socket
import socketserver
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from itertools import chain, repeat

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from quantship.serving import recording, stalls
from quantship.serving.client import Client
from quantship.serving.dialect import COMPLETION
from tests.support.scripted_server import ScriptedServer, Turn, event

TOKEN = event({"choices": [{"text": "é"}]})
END = event({"choices": [{"text": "", "finish_reason": "length"}]}) + b"data: [DONE]\n\n"
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n"
WORDS = Turn("one two three")


@pytest.fixture(autouse=True)
def _no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    yield
    recording._make_tls_context.cache_clear()


def send(url, count=1, **options):
    with httpx.Client(base_url=url, **options) as http:
        bodies = [{"prompt": str(number), "max_tokens": 8} for number in range(count)]
        return Client(http, "m").stream_together(COMPLETION, bodies)


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


@contextmanager
def listening(handle):
    """Call `handle` with each connection and the head of its request."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            head = b""
            while not head.endswith(b"\r\n\r\n") and (byte := self.request.recv(1)):
                head += byte
            with suppress(OSError):
                handle(self.request, head)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def answering(*blocks, pause_s=0.02, stays_open=False):
    def handle(connection, _):
        connection.recv(1 << 16)
        for block in blocks:
            connection.sendall(block)
            time.sleep(pause_s)
        if stays_open:
            connection.recv(1)

    return listening(handle)


def test_an_event_has_the_time_of_its_last_byte_and_not_of_its_parsing():
    sent, whole = [], chunk(TOKEN)
    cut = whole.index("é".encode()) + 1

    def handle(connection, _):
        connection.recv(1 << 16)
        for block in (HEAD + b"\r\n" + whole, whole[:cut], whole[cut:] + whole, chunk(END) + b"0\r\n\r\n"):
            sent.append(time.perf_counter())
            connection.sendall(block)
            time.sleep(0.2)

    with listening(handle) as url:
        (stream,) = send(url).streams
    first, second, third, _ = (each.arrived_at for each in stream.draft.chunks)
    assert (stream.reply.content, stream.reply.error) == ("ééé", None)
    assert stream.sent_at < sent[0] < first < sent[1] < sent[2] < second == third < sent[3]


@pytest.mark.parametrize(
    "blocks",
    [
        [HEAD + b"\r\n", chunk(TOKEN), chunk(END), b"0\r\n\r\n"],
        [HEAD + b"\r\n" + chunk(TOKEN + END)],
        [HEAD + b"Content-Encoding: gzip\r\n\r\n", chunk(gzip.compress(TOKEN + END)), b"0\r\n\r\n"],
    ],
    ids=["keep-alive", "no last chunk", "compressed"],
)
def test_an_answer_ends_although_its_connection_stays_open(blocks):
    with answering(*blocks, stays_open=True) as url:
        (stream,) = send(url).streams
    assert (stream.reply.content, stream.reply.error) == ("é", None)


@pytest.mark.parametrize("blocks", [[HEAD + b"\r\n", chunk(TOKEN)], [b"SSH-2.0\r\n\r\n"], []])
def test_a_broken_connection_raises_what_the_servers_explain(blocks):
    with answering(*blocks) as url, pytest.raises(httpx.TransportError) as raised:
        send(url, params={"key": "secret"})
    assert "secret" not in str(raised.value)


def test_damaged_framing_is_an_error():
    with answering(HEAD + b"\r\n", chunk(TOKEN), b"zz\r\n" + END) as url, suppress(httpx.TransportError):
        assert "broke off" in send(url).streams[0].reply.error


def test_many_streams_keep_their_order():
    with ScriptedServer(lambda body: Turn(f"{body['prompt']} b")) as server:
        assert [stream.reply.content for stream in send(server.url, 40).streams] == [f"{n} b" for n in range(40)]


def wait_until_idle(server):
    deadline = time.monotonic() + 10
    while server.in_flight and time.monotonic() < deadline:
        time.sleep(0.01)
    return not server.in_flight


@pytest.mark.parametrize("fault", [Turn("Out of memory", status=500), Turn(raw=[event({"error": "Out of memory"})])])
def test_one_failed_stream_ends_the_others(fault):
    def script(body):
        return fault if body["prompt"] == "1" else Turn(raw=repeat(b": ping\n\n"))

    with ScriptedServer(script, word_s=0.01) as server:
        (stream,) = send(server.url, 3).streams
        assert "Out of memory" in stream.reply.error and wait_until_idle(server)


def test_a_stream_that_stalls_after_the_others_ended_is_a_stall(monkeypatch):
    monkeypatch.setattr(stalls.Pace, "patience_s", lambda *_: 0.3)
    with ScriptedServer(lambda body: Turn("a b", hang=body["prompt"] == "1")) as server:
        (stream,) = send(server.url, 3).streams
    assert stream.reply.stalled and "1 request open" in stream.reply.error


def test_an_endless_answer_is_cut_off():
    with ScriptedServer(lambda _: Turn(raw=chain([TOKEN], repeat(b": " + b"x" * 60_000 + b"\n\n")))) as server:
        assert "had not ended after 64 MiB" in send(server.url).streams[0].reply.error


def test_ctrl_c_closes_the_connections(request):
    # A shell's background job, such as a lane of .ci/run, starts with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def script(_):
        if len(server.requests) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return Turn(raw=repeat(b": ping\n\n"))

    with ScriptedServer(script, word_s=0.01) as server:
        with pytest.raises(KeyboardInterrupt):
            send(server.url)
        assert wait_until_idle(server)


def test_a_pause_of_the_reading_thread_is_measured(monkeypatch):
    read = recording._Recorder.buffer_updated
    monkeypatch.setattr(recording._Recorder, "buffer_updated", lambda *given: (time.sleep(0.2), read(*given)))
    with answering(HEAD + b"\r\n", chunk(TOKEN + END) + b"0\r\n\r\n", pause_s=0.1) as url:
        timed = send(url)
    assert timed.cpu_seconds < 0.15 < timed.lag_seconds < timed.seconds


def test_the_api_key_is_sent_and_hidden():
    with ScriptedServer(lambda _: WORDS, key="right") as server:
        right, wrong = (
            send(server.url, headers={"Authorization": f"Bearer {key}"}).streams[0].reply for key in ("right", "other")
        )
    assert (right.content, wrong.error) == (WORDS.content, "HTTP 401: Wrong key: Bearer ***")


@pytest.fixture
def certificate(tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    path = tmp_path / "server.pem"
    path.write_bytes(
        builder.add_extension(address, critical=False).sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return path


@pytest.fixture
def secure_url(certificate, monkeypatch):
    context, accept = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), socketserver.TCPServer.get_request
    context.load_cert_chain(certificate)

    def accept_securely(listener):
        connection, address = accept(listener)
        return context.wrap_socket(connection, server_side=True), address

    with ScriptedServer(lambda _: WORDS, word_s=0.005) as server:
        monkeypatch.setattr(type(server._http), "get_request", accept_securely)
        yield server.url.replace("http:", "https:")


def test_a_certificate_is_verified(secure_url, certificate, monkeypatch):
    with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        send(secure_url)
    recording._make_tls_context.cache_clear()
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert [stream.reply.content for stream in send(secure_url, 2).streams] == [WORDS.content] * 2


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "ALL_PROXY"])
def test_a_proxy_tunnels_tls_unless_no_proxy_names_the_host(secure_url, certificate, monkeypatch, variable):
    heads = []

    def tunnel(connection, head):
        heads.append(head)
        with socket.create_connection(("127.0.0.1", httpx.URL(secure_url).port)) as server:
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {connection: server, server: connection}
            while block := (source := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[source].sendall(block)

    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with listening(tunnel) as proxy:
        monkeypatch.setenv(variable, proxy.replace("//", "//me:word@"))
        assert send(secure_url).streams[0].reply.content == WORDS.content
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert send(secure_url).streams[0].reply.content == WORDS.content
    (head,) = heads
    assert head.startswith(b"CONNECT") and base64.b64encode(b"me:word") in head


def test_the_urls_password_path_and_query_are_sent():
    heads = []

    def handle(connection, head):
        heads.append(head)
        connection.recv(1 << 16)
        connection.sendall(HEAD + b"\r\n" + chunk(TOKEN + END) + b"0\r\n\r\n")

    with listening(handle) as url:
        assert send(url.replace("//", "//me:p%40ss@") + "/api", params={"v": 1}).streams[0].reply.content == "é"
    assert heads[0].startswith(b"POST /api/v1/completions?v=1 ") and base64.b64encode(b"me:p@ss") in heads[0]
    assert b"chunked" not in heads[0]
