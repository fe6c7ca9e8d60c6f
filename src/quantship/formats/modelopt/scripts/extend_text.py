"""Usage: extend_text.py CHECKPOINT REQUEST. Writes chunks.json: calibration text that reaches a model's experts.

After the usual chunks come the rest of the given text, and then the model's own answers to prompts. The text ends with
the chunk that reaches the last expert.
"""

import contextlib
import json
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from quantship.corpus.scripts import time_limit
from quantship.corpus.scripts.render_corpus import load_tokenizer
from quantship.formats.modelopt.scripts.layer_weights import LayerWeights, Request, list_gpu_room
from quantship.formats.modelopt.scripts.routed_experts import find_experts
from quantship.source.scripts.calibration import Float32Products, cut_into_chunks, group_into_batches, read_chunks
from quantship.source.scripts.layer_loop import LayerLoop, move
from quantship.source.scripts.source_model import is_shortage

_MOST_CHUNKS_PER_PASS = 128
# A template's system prompt is the same in every prompt, and reaches no new expert.
_SHARED_PROMPT_TOKENS = 32
_TOP_TOKENS = 100


class Coverage:
    """The calibration text so far, and the experts that it has not reached."""

    def __init__(self, weights: LayerWeights) -> None:
        self.weights = weights
        self.experts = {layer: list(find_experts(layer).values()) for layer in weights.layers}
        self.chunks: list[list[int]] = []
        self.useful_chunks = 0
        """The number of chunks up to the last one that reached a new expert."""

    @property
    def is_complete(self) -> bool:
        return not any(each.list_below(1) for experts in self.experts.values() for each in experts)

    def read(self, chunks: list[list[int]]) -> bool:
        """Add the chunks, and return whether they reached a new expert."""
        weights, before = self.weights, self.useful_chunks
        batches = group_into_batches(weights.model, chunks)
        for layer, calls in LayerLoop(weights.model, weights.layers, batches):
            weights.load(layer)
            experts, end = self.experts[layer], len(self.chunks)
            with contextlib.ExitStack() as hooks:
                for each in experts:
                    hooks.enter_context(each.counting())
                for batch, call in zip(batches, calls, strict=True):
                    unreached, end = [each.list_below(1) for each in experts], end + len(batch)
                    call.run()
                    if unreached != [each.list_below(1) for each in experts]:
                        self.useful_chunks = max(self.useful_chunks, end)
            weights.unload(layer)
        self.chunks += chunks
        return self.useful_chunks > before


class Writer:
    """Samples the model's answers. Layers stay loaded while there is room; the others are read for each token."""

    def __init__(self, weights: LayerWeights, tokenizer: Any, request: Request) -> None:
        self.weights, self.tokenizer, self.request = weights, tokenizer, request
        model, ends = weights.model, weights.model.generation_config.eos_token_id or tokenizer.eos_token_id
        self.ends = ends if isinstance(ends, list) else [ends] * (ends is not None)
        self.padding = self.ends[0] if self.ends else 0
        # The source's own settings may ask for greedy decoding, or for a cache that has to be compiled.
        model.generation_config = transformers.GenerationConfig(
            do_sample=True,
            top_k=_TOP_TOKENS,
            max_new_tokens=request["writing"]["new_tokens"],
            eos_token_id=self.ends or None,
            pad_token_id=self.padding,
            use_cache=True,
        )
        if weights.device.type == "cuda" and model.config.model_type in transformers.CONFIG_MAPPING:
            # A loop over hundreds of experts takes a second for each token.
            with contextlib.suppress(ValueError):
                model.set_experts_implementation("grouped_mm")
            # transformers would decode with a copy of each token's experts, which a batch has no room for.
            model._optimize_model_for_decode = contextlib.nullcontext

    def write(self, prompts: list[str], seed: int) -> list[int]:
        """Return the tokens of all prompts, each with its answer. A batch that the GPU has no room for is halved."""
        try:
            return self._write_batch(prompts, seed)
        except torch.OutOfMemoryError:
            if len(prompts) == 1:
                raise
        # Outside the handler, whose traceback keeps the failed batch's tensors alive.
        half = len(prompts) // 2
        return self.write(prompts[:half], seed) + self.write(prompts[half:], seed)

    def _write_batch(self, prompts: list[str], seed: int) -> list[int]:
        rows = self._encode(prompts)
        width, device = max(map(len, rows)), self.weights.device
        ids = torch.tensor([[self.padding] * (width - len(row)) + row for row in rows], device=device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
        torch.manual_seed(seed)
        with self._placing_layers():
            answers = self.weights.model.generate(input_ids=ids, attention_mask=mask)[:, width:].tolist()
        tokens = []
        for row, answer in zip(rows, answers, strict=True):
            end = next((at + 1 for at, token in enumerate(answer) if token in self.ends), len(answer))
            tokens += row + answer[:end]
        return tokens

    def _encode(self, prompts: list[str]) -> list[list[int]]:
        rows = list(map(self._encode_one, prompts))
        differing = (at for at, tokens in enumerate(zip(*rows, strict=False)) if len(set(tokens)) > 1)
        shared, half = next(differing, 0), _SHARED_PROMPT_TOKENS // 2
        return [row[:half] + row[shared - half :] for row in rows] if shared > _SHARED_PROMPT_TOKENS else rows

    def _encode_one(self, prompt: str) -> list[int]:
        # A vision model's template takes a list of parts only.
        for content in (prompt, [{"type": "text", "text": prompt}]) if self.tokenizer.chat_template else ():
            with contextlib.suppress(Exception):  # a template can raise anything
                turns = [{"role": "user", "content": content}]
                text = time_limit.apply_chat_template(self.tokenizer, turns, add_generation_prompt=True)
                if prompt in text:
                    return list(self.tokenizer.encode(text, add_special_tokens=False))
        return list(self.tokenizer.encode(f"{prompt}\n\n"))

    @contextlib.contextmanager
    def _placing_layers(self) -> Iterator[None]:
        weights, request = self.weights, self.request
        memory = request["memory"] - psutil.Process().memory_info().rss
        # A CPU also needs room for float32 copies, and reads a layer from the page cache quickly.
        rooms = {weights.device: memory / 2}
        if weights.device.type == "cuda":
            torch.cuda.empty_cache()
            rooms = {torch.device("cuda", index): room for index, room in enumerate(list_gpu_room(memory))}
        rooms = {device: room * request["usable_share"] - request["cache_bytes"] for device, room in rooms.items()}
        # Leave room for the layer that is being read, beside what is always loaded.
        sizes = list(map(weights.count_bytes, weights.layers))
        rooms[weights.device] -= 2 * max(sizes) + weights.count_bytes(weights.model) - sum(sizes)
        with contextlib.ExitStack() as cleanup:
            for layer, size in zip(weights.layers, sizes, strict=True):
                cleanup.callback(weights.unload, layer)
                if device := next((device for device, room in rooms.items() if room >= size), None):
                    rooms[device] -= size
                    weights.load(layer, device)
                    if device != weights.device:
                        self._run_on(layer, device, cleanup)
                else:
                    cleanup.enter_context(layer.register_forward_pre_hook(lambda layer, _: weights.load(layer)))
                    cleanup.enter_context(layer.register_forward_hook(lambda layer, *_: weights.unload(layer)))
            yield

    def _run_on(self, layer: Any, device: Any, cleanup: contextlib.ExitStack) -> None:
        def send(_layer: Any, args: Any, kwargs: Any) -> Any:
            return move((args, kwargs), device)

        cleanup.enter_context(layer.register_forward_pre_hook(send, with_kwargs=True))
        cleanup.enter_context(layer.register_forward_hook(lambda _layer, _, output: move(output, self.weights.device)))


def read_given_text(coverage: Coverage, given: list[list[int]], least: int) -> None:
    """Read the usual chunks, and then twice as many each time, as each pass reads the whole model."""
    while (done := len(coverage.chunks)) < len(given) and not coverage.is_complete:
        coverage.read(given[done : done + min(max(least, done), _MOST_CHUNKS_PER_PASS)])
        print(f"[{len(coverage.chunks)}/{len(given)}]")


def read_own_text(coverage: Coverage, checkpoint: Path, request: Request) -> str:
    """Generate calibration text until a batch reaches no new expert. Return the reason for stopping."""
    plan, tokenizer = request["writing"], load_tokenizer(checkpoint, request["allow_code"])
    writer = Writer(coverage.weights, tokenizer, request)
    for number, prompts in enumerate(request["prompts"]):
        if (room := plan["most_chunks"] - len(coverage.chunks)) <= 0:
            return "limit"
        try:
            tokens = writer.write(prompts, seed=number)
        except Exception as error:  # a checkpoint's own code is often too old for transformers' caches
            if isinstance(error, OSError) or is_shortage(error):
                raise
            traceback.print_exc()
            return "failure"
        has_gained = coverage.read(cut_into_chunks(tokenizer, tokens, request["text"]["chunk_tokens"])[:room])
        print(f"[{number + 1}/{len(request['prompts'])}]")
        if coverage.is_complete:
            return "complete"
        if not has_gained:
            return "no gain"
    return "limit" if len(coverage.chunks) >= plan["most_chunks"] else "size"


def main(checkpoint: Path, request: Request) -> None:
    weights, text = LayerWeights(checkpoint, request), request["text"]
    given, coverage = read_chunks(checkpoint, text, request["allow_code"]), Coverage(weights)
    with torch.no_grad(), Float32Products(enabled=weights.device.type == "cpu"):
        read_given_text(coverage, given, text["least_chunks"])
        ending = "complete" if coverage.is_complete else read_own_text(coverage, checkpoint, request)
    chunks = given + coverage.chunks[len(given) :]
    if coverage.is_complete:
        chunks = chunks[: max(text["least_chunks"], coverage.useful_chunks)]
    result = {"chunks": chunks, "generated_tokens": sum(map(len, chunks[len(given) :])), "ending": ending}
    Path("chunks.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_bytes()))
