"""Log-likelihoods through llama.cpp's bindings, in shared batches, against the server's, token by token."""

import pytest

from quantship.core.process import Job
from quantship.core.progress import activity
from quantship.engines.llama_cpp.server import LlamaServer
from quantship.formats.gguf.convert import convert
from quantship.recipe.model import Recipe
from quantship.serving.likelihoods import request_likelihood
from quantship.serving.server import Needs
from quantship.source.checkpoint import fetch_checkpoint
from quantship.source.scripts.continuations import encode_pair
from quantship.source.source import resolve_source

WORDS = "the sky is blue and grass grows on a hill near our old house".split()  # noqa: SIM905
PAIRS = [
    *(("Question: which one?\n", f" {first} {second} today") for first in WORDS[:7] for second in WORDS[:10]),
    *((" ".join(WORDS[:count]), ending) for count in range(1, 8) for ending in (" sky", " a very old house")),
    ("", "The sky"),
]


def encode_words(text):
    return [0, *map(len, text.split())]


@pytest.mark.parametrize(
    ("context", "continuation", "max_tokens", "expected"),
    [
        ("a bb ", "ccc dddd", None, ([0, 1, 2], [3, 4])),
        ("a bb", "b", None, ([0, 1], [3])),
        ("", "a", None, ([0], [1])),
        ("a bb", " ccc", 2, ([2], [3])),
        ("a", " bb ccc", 2, None),
    ],
)
def test_a_pair_is_split_where_the_context_ends(context, continuation, max_tokens, expected):
    assert encode_pair(encode_words, context, continuation, max_tokens) == expected


@pytest.mark.real
@pytest.mark.parametrize("name", ["laguna", "nemotron-h"])
def test_the_bindings_and_the_server_agree_on_windowed_and_recurrent_layers(store, llama, tiny, tmp_path, name):
    checkpoint = fetch_checkpoint(store, resolve_source(str(tiny[name]), Recipe().source))
    server = LlamaServer(llama, convert(store, llama, checkpoint, Recipe()))
    with activity("score") as bar:
        job = Job(tmp_path, tmp_path / "log", bar)
        batched = server.make_likelihood_scorer(100).score(job, PAIRS)
        with server.running(job, Needs(256)) as client:
            served = [request_likelihood(client, *pair, None) for pair in PAIRS[::3]]
    assert [each[0] for each in batched[::3]] == pytest.approx([each[0] for each in served], abs=0.02)
    assert [each[1] for each in batched[::3]] == [each[1] for each in served]
    assert len({round(each[0], 3) for each in served}) > 20
