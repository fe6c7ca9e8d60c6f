"""A mock of vLLM that streams at a set rate, in a process of its own.

Each decode step sends one token to every stream, as one SSE event in one HTTP chunk, in the form that vLLM 0.35
gives them. GET /times returns when each token of the last streams was sent, by their `cache_salt`.
"""

import json
import selectors
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress

MODEL = "mock-135m"
PREFILL_SECONDS = 0.005
HEAD = (
    b"HTTP/1.1 200 OK\r\nserver: uvicorn\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"connection: close\r\ntransfer-encoding: chunked\r\n\r\n"
)


@contextmanager
def mock_vllm(step_seconds):
    """Yield the URL of a mock whose decode steps take this long."""
    with subprocess.Popen([sys.executable, __file__, str(step_seconds)], stdout=subprocess.PIPE, text=True) as mock:
        try:
            yield f"http://127.0.0.1:{int(mock.stdout.readline())}"
        finally:
            mock.kill()


def chunk(data):
    event = f"data: {data if isinstance(data, str) else json.dumps(data, separators=(',', ':'))}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


class Stream:
    def __init__(self, connection, request):
        self.connection, self.left, self.times = connection, request["max_tokens"], []
        self.first_at = time.perf_counter() + PREFILL_SECONDS
        head = {"id": f"cmpl-{uuid.uuid4().hex[:16]}", "object": "text_completion", "created": 1798713726}
        head["model"] = MODEL

        def token(finish_reason):
            choice = {"index": 0, "text": " word", "logprobs": None, "finish_reason": finish_reason}
            choice |= dict.fromkeys(("stop_reason", "prompt_token_ids", "token_ids", "weight_versions"))
            return chunk(head | {"choices": [choice], "kv_transfer_params": None})

        prompt = len(request["prompt"])
        usage = {"prompt_tokens": prompt, "total_tokens": prompt + self.left, "completion_tokens": self.left}
        usage["prompt_tokens_details"] = {"cached_tokens": 0}
        self.token = token(None)
        self.ending = [token("length"), chunk(head | {"choices": [], "usage": usage}), chunk("[DONE]"), b"0\r\n\r\n"]

    def send_token(self):
        self.left -= 1
        self.times.append(time.perf_counter())
        try:
            for block in (self.token,) if self.left else self.ending:
                self.connection.sendall(block)
        except OSError:
            self.left = 0
        if not self.left:
            self.connection.close()


class Mock:
    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.selector = selectors.DefaultSelector()
        self.selector.register(self.listener, selectors.EVENT_READ)
        self.streams, self.times = [], {}

    def serve(self, step_seconds):
        step_at = 0
        while True:
            is_idle = not self.streams
            while ready := self.selector.select(0 if self.streams else None):
                for key, _ in ready:
                    self.read(key.fileobj, key.data)
            step_at = self.streams[0].first_at if is_idle else step_at + step_seconds
            if (rest := step_at - time.perf_counter()) > 0:
                time.sleep(rest)
            now = time.perf_counter()
            for stream in self.streams:
                if stream.first_at <= now:
                    stream.send_token()
            self.streams = [stream for stream in self.streams if stream.left]

    def read(self, connection, received):
        if connection is self.listener:
            connection, _ = self.listener.accept()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.selector.register(connection, selectors.EVENT_READ, bytearray())
            return
        block = b""
        with suppress(OSError):
            block = connection.recv(1 << 16)
        received += block
        head, ended, body = bytes(received).partition(b"\r\n\r\n")
        length = int(head.lower().partition(b"content-length:")[2].partition(b"\r")[0] or 0) if ended else 0
        if block and (not ended or len(body) < length):
            return
        self.selector.unregister(connection)
        if block:
            self.answer(connection, head.split()[1].decode(), json.loads(body or b"{}"))
        else:
            connection.close()

    def answer(self, connection, route, request):
        if request.get("stream"):
            if not self.streams:
                self.times = {}
            connection.sendall(HEAD)
            self.streams.append(stream := Stream(connection, request))
            self.times[request["cache_salt"]] = stream.times
            return
        pages = {
            "/v1/models": {"data": [{"id": MODEL, "owned_by": "vllm", "max_model_len": 32768}]},
            "/v1/chat/completions": {"choices": [{"message": {"content": "Hi"}, "finish_reason": "length"}]},
            "/tokenize": {"tokens": list(range(1000, 5000))},
            "/times": self.times,
        }
        body, status = json.dumps(pages.get(route, {})).encode(), b"200 OK" if route in pages else b"404 Not Found"
        with connection:
            connection.sendall(b"HTTP/1.1 %s\r\ncontent-length: %d\r\n\r\n%s" % (status, len(body), body))


if __name__ == "__main__":
    mock = Mock()
    print(mock.listener.getsockname()[1], flush=True)
    mock.serve(float(sys.argv[1]))
