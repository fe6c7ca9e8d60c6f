"""The faults that `plan` reads from the header of a trial conversion."""

import pytest

from quantship.core.errors import InputError, UnsupportedError
from quantship.formats.gguf.checks.trial import require_a_usable_header
from quantship.source.gguf_header import read_parts
from tests.support.small_model import LAYERS, TOKENS, small_checkpoint, write_small_model
from tests.support.zoo_faults import with_keys

TOKEN_LIST = "tokenizer.ggml.tokens"


@pytest.fixture
def check(store, tmp_path):
    def run(keys, **config):
        with_keys(keys)(path := write_small_model(tmp_path / "model.gguf"))
        source = small_checkpoint(store, tmp_path / "source", config=config).source
        require_a_usable_header(read_parts([path]), source)

    return run


def test_a_hybrid_model_with_some_attention_layers_is_accepted(check):
    assert check({"llama.attention.head_count_kv": [0, 2] * (LAYERS // 2)}) is None


@pytest.mark.parametrize(
    ("keys", "config", "words"),
    [
        ({"llama.block_count": LAYERS + 1}, {"num_nextn_predict_layers": 1}, "MTP layers in num_nextn_predict_layers"),
        ({"llama.attention.head_count_kv": [0] * LAYERS}, {}, "finds no attention layer"),
        ({}, {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": False}, "uses the embedding instead"),
        ({"tokenizer.ggml.model": "llama", TOKEN_LIST: [*TOKENS[:-1], "Ġthe"]}, {}, "loses spaces"),
        ({TOKEN_LIST: [*TOKENS[:-1], "a"]}, {}, "cannot use the source's tokenizer. Duplicate tokens"),
        ({TOKEN_LIST: [*TOKENS[:-1], "<0x00>"], "tokenizer.ggml.merges": None}, {}, "has no tokenizer.model"),
    ],
)
def test_a_header_that_could_not_be_released_is_refused_with_its_cause(check, keys, config, words):
    with pytest.raises((InputError, UnsupportedError), match=words):
        check(keys, **config)
