"""A client for an OpenAI-compatible server."""

import json
from collections.abc import Iterator
from typing import Any

import httpx


class RequestRefusedError(Exception):
    """The server is alive, and answered with an error."""


class Client:
    def __init__(self, http: httpx.Client, model: str) -> None:
        self.http = http
        self.model = model

    def post(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        response = self.http.post(route, json={"model": self.model, **body})
        _raise_if_refused(response)
        return dict(json.loads(response.text))

    def stream(self, route: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        request = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}, **body}
        with self.http.stream("POST", route, json=request) as response:
            _raise_if_refused(response)
            # Not iter_lines, which also breaks at the Unicode line separators that a model may write.
            pending = ""
            for text in response.iter_text():
                *lines, pending = (pending + text).split("\n")
                for line in lines:
                    if line.startswith("data: {"):
                        event = json.loads(line.removeprefix("data: "))
                        if "error" in event:
                            raise RequestRefusedError(str(event["error"])[:300])
                        yield event

    def tokenize(self, text: str, *, add_special: bool = False) -> list[int]:
        # No part of OpenAI's API: llama-server reads the first pair of keys, vLLM the second.
        body = {"content": text, "add_special": add_special, "prompt": text, "add_special_tokens": add_special}
        return list(self.post("/tokenize", body)["tokens"])


def _raise_if_refused(response: httpx.Response) -> None:
    if response.is_error:
        response.read()
        raise RequestRefusedError(f"HTTP {response.status_code}: {response.text[:300]}")
