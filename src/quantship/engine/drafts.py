"""vLLM's count of speculation, which it gives for the server and not for a request."""

import re

from quantship.engine.client import Client


def drafted_so_far(client: Client) -> tuple[int, int] | None:
    """The tokens that were drafted, and those of them that were accepted."""
    if client.engine == "llama.cpp":
        return None
    text = client.http.get("/metrics").text
    drafted, accepted = (
        re.findall(rf"^vllm:spec_decode_num_{name}_tokens_total\S* (\S+)$", text, re.MULTILINE)
        for name in ("draft", "accepted")
    )
    return (round(sum(map(float, drafted))), round(sum(map(float, accepted)))) if drafted else None
