"""Gets the log-likelihood of a continuation from a running server, without `echo`, which llama-server ignores."""

import math
from functools import partial

from quantship.serving.client import Client
from quantship.serving.dialect import COMPLETION
from quantship.source.scripts.continuations import encode_pair

Likelihood = tuple[float, bool]
"""The log probability of a continuation, and whether greedy decoding would produce it."""
_FORCING_BIAS = 1e4


def request_likelihood(client: Client, context: str, continuation: str, max_tokens: int | None) -> Likelihood | None:
    """Return None if this server cannot score the continuation."""
    if not (parts := encode_pair(partial(client.tokenize, add_special=True), context, continuation, max_tokens)):
        return None
    if client.dialect.likelihoods == "prompt_logprobs":
        return _read_prompt_logprobs(client, *parts)
    return _force_tokens(client, *parts)


def _read_prompt_logprobs(client: Client, head: list[int], tail: list[int]) -> Likelihood:
    request = {"prompt": head + tail, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 1}
    positions = client.post(COMPLETION, request)["choices"][0]["prompt_logprobs"][len(head) :]
    entries = [position[str(token)] for position, token in zip(positions, tail, strict=True)]
    return _sum([(entry["logprob"], entry["rank"] == 1) for entry in entries])


def _force_tokens(client: Client, head: list[int], tail: list[int]) -> Likelihood | None:
    """Generate one token at a time, with a bias that forces it. The server reports the probability before the bias."""
    scores = []
    for position, token in enumerate(tail):
        request = {"prompt": head + tail[:position], "n_predict": 1, "n_probs": 1, "temperature": 0}
        reported = client.post("/completion", request | {"logit_bias": [[token, _FORCING_BIAS]], "cache_prompt": True})
        entries = reported.get("completion_probabilities") or [{}]
        if entries[0].get("id") != token:  # it reports nothing for a token that is part of a character
            return None
        scores.append((entries[0]["logprob"], entries[0]["top_logprobs"][0]["id"] == token))
    return _sum(scores)


def _sum(scores: list[tuple[float | None, bool]]) -> Likelihood:
    # JSON has null for NaN.
    return sum(math.nan if value is None else value for value, _ in scores), all(is_top for _, is_top in scores)
