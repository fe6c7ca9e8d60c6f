"""Sizes the calibration text of a mixture of experts: how far it may be extended, and how much the model may write."""

import itertools
import random
from dataclasses import dataclass

import yaml

from quantship.core.files import CONFIGS
from quantship.core.machine import Machine
from quantship.core.text_files import read_text
from quantship.memory.layout import Workload, layout_from_config
from quantship.recipe.model import Recipe
from quantship.recipe.variants import NVFP4
from quantship.source.quantized import detect_scheme
from quantship.source.source import Source, experts_per_layer, experts_per_token

# With 512 experts and 10 for each token, this gives about the 262,144 tokens of ModelOpt's default.
_TOKENS_PER_EXPERT = 4096
USABLE_SHARE = 0.85  # of a GPU while the model writes; the rest is for activations
PROMPT_TOKENS = 64
_MOST_NEW_TOKENS, _LEAST_NEW_TOKENS = 128, 16
_MOST_SEQUENCES, _LEAST_SEQUENCES = 128, 8
_LEAST_CACHE_BYTES, _MOST_CACHE_BYTES = 64e6, 8e9
# Each step of sampling reads all weights that no GPU holds. This many bytes take about an hour.
_MOST_READ_BYTES = 4e12


@dataclass(frozen=True)
class Writing:
    """The most text that a model writes: `batches` times `sequences` answers of `new_tokens`."""

    batches: int
    sequences: int
    new_tokens: int
    most_tokens: int
    """Writing stops when the whole calibration text has this length."""

    @property
    def tokens(self) -> int:
        return self.batches * self.sequences * (PROMPT_TOKENS + self.new_tokens)


def count_wanted_tokens(source: Source) -> int:
    """Count the tokens that give the average expert enough. This is 0 for a dense model."""
    return _TOKENS_PER_EXPERT * experts_per_layer(source.text_config) // (experts_per_token(source.text_config) or 1)


def may_extend(variant: str, source: Source, recipe: Recipe, usual_tokens: int) -> bool:
    """Whether the text is extended while some expert has seen no token. Only input scales depend on that."""
    quantizes_inputs = variant != NVFP4 or recipe.modelopt.scheme == "W4A4"
    return quantizes_inputs and usual_tokens < min(count_wanted_tokens(source), recipe.modelopt.max_calibration_tokens)


def count_loaded_bytes(source: Source) -> int:
    """An FP8 source is loaded in BF16."""
    return source.weight_bytes * (2 if detect_scheme(source) else 1)


def count_cache_bytes(source: Source) -> float:
    """Return the room for the cache of the answers that are sampled at once, which stays small beside the model."""
    return min(max(count_loaded_bytes(source) / 16, _LEAST_CACHE_BYTES), _MOST_CACHE_BYTES)


def count_streamed_bytes(source: Source, machine: Machine) -> float:
    """Count the weights that no GPU holds while the model writes."""
    rooms = (
        USABLE_SHARE * (gpu.memory_bytes or machine.memory_bytes) - count_cache_bytes(source) for gpu in machine.gpus
    )
    return max(0, count_loaded_bytes(source) - sum(max(0, room) for room in rooms))


def plan_writing(source: Source, recipe: Recipe, machine: Machine) -> Writing:
    """Plan by the machine's GPUs and never by its free memory, so that the same machine writes the same text."""
    most_tokens = min(count_wanted_tokens(source), recipe.modelopt.max_calibration_tokens)
    steps = int(_MOST_READ_BYTES // max(1, count_streamed_bytes(source, machine)))
    new_tokens = max(_LEAST_NEW_TOKENS, min(_MOST_NEW_TOKENS, steps, (source.context_tokens or 4096) // 2))
    sequences = _count_sequences(source, PROMPT_TOKENS + new_tokens)
    return Writing(
        min(steps // new_tokens, -(-most_tokens // (sequences * new_tokens))), sequences, new_tokens, most_tokens
    )


def _count_sequences(source: Source, tokens: int) -> int:
    layout = layout_from_config(source)
    # Llama 4 runs every token of a batch through every expert.
    if not layout or layout.architecture.startswith("llama4"):
        return _LEAST_SEQUENCES
    load = Workload(tokens)
    each = sum(tokens * layer.kv_token_bytes(load) + layer.state_bytes(load) for layer in layout.layers)
    return max(_LEAST_SEQUENCES, min(_MOST_SEQUENCES, int(count_cache_bytes(source) // max(1, each))))


def list_prompts(writing: Writing) -> list[list[str]]:
    """List each batch's prompts. They hold none of the evaluation text, and none of the user's."""
    groups = []
    for group in yaml.safe_load(read_text(CONFIGS / "corpus" / "prompts.yaml")):
        prompts = [request.format(subject) for request in group["requests"] for subject in group["subjects"]]
        random.Random(0).shuffle(prompts)
        groups.append(itertools.cycle(prompts))
    turns = map(next, itertools.cycle(groups))
    return [list(itertools.islice(turns, writing.sequences)) for _ in range(writing.batches)]
