"""Computes the log-likelihood of each continuation after its context, through llama-cpp-python. Writes result.json.

A context is read once for all of its continuations, and short ones share a batch.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import llama_cpp
import numpy as np

from quantship.formats.gguf.scripts import llama_model
from quantship.formats.gguf.scripts.llama_model import Row
from quantship.source.scripts.continuations import encode_pair
from quantship.source.scripts.divergence import Array


@dataclass
class Continuation:
    tokens: list[int]
    log_likelihood: float = 0
    is_greedy: bool = True


@dataclass
class Tree:
    """A context with continuations that fit the cache together."""

    context: list[int]
    continuations: list[Continuation] = field(default_factory=list)

    @property
    def branches(self) -> list[Continuation]:
        """The continuations that need a sequence of their own. The context's last logits score a first token."""
        return [each for each in self.continuations if len(each.tokens) > 1]

    @property
    def cells(self) -> int:
        return len(self.context) + sum(len(each.tokens) - 1 for each in self.continuations)

    @property
    def sequences(self) -> int:
        return max(1, len(self.branches))


Targets = list[tuple[Continuation, int]]
"""The continuations whose next token one row of logits predicts, each with that token."""


def plant_trees(by_context: dict[tuple[int, ...], list[Continuation]], cells: int, sequences: int) -> Iterator[Tree]:
    for context, continuations in by_context.items():
        tree = Tree(list(context))
        for continuation in continuations:
            tree.continuations.append(continuation)
            if tree.cells > cells or tree.sequences > sequences:
                yield Tree(tree.context, tree.continuations[:-1])
                tree = Tree(tree.context, [continuation])
        yield tree


def gather_passes(trees: Iterator[Tree], cells: int, sequences: int) -> Iterator[list[Tree]]:
    together: list[Tree] = []
    for tree in trees:
        more = [*together, tree]
        if together and (sum(each.cells for each in more) > cells or sum(each.sequences for each in more) > sequences):
            yield together
            together = []
        together.append(tree)
    if together:
        yield together


def add_scores(logits: Array, targets: Targets) -> None:
    top = int(logits.argmax())
    log_total = float(logits[top] + np.log(np.exp(logits - logits[top]).sum()))
    for continuation, token in targets:
        continuation.log_likelihood += float(logits[token]) - log_total
        continuation.is_greedy &= token == top


class Scorer(llama_model.Model):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args, args.context_tokens, args.batch_tokens, args.sequences)
        self.batch_tokens = args.batch_tokens

    def score(self, trees: list[Tree]) -> None:
        """Read the contexts, copy each to its branches' sequences, and read those. Recurrent layers allow that too."""
        llama_cpp.llama_memory_clear(self.memory, False)
        contexts, branches = list[tuple[Row, Targets]](), list[tuple[Row, Targets]]()
        copies, first = [], 0
        for tree in trees:
            *start, last = tree.context
            contexts += [(Row(token, position, first, False), []) for position, token in enumerate(start)]
            contexts.append(
                (Row(last, len(start), first, True), [(each, each.tokens[0]) for each in tree.continuations])
            )
            for sequence, branch in enumerate(tree.branches, first):
                copies += [(first, sequence)] * (sequence != first)
                for position, (token, target) in enumerate(zip(branch.tokens, branch.tokens[1:], strict=False)):
                    branches.append((Row(token, len(tree.context) + position, sequence, True), [(branch, target)]))
            first += tree.sequences
        self._read(contexts)
        for source, destination in copies:
            llama_cpp.llama_memory_seq_cp(self.memory, source, destination, -1, -1)
        self._read(branches)

    def _read(self, rows: list[tuple[Row, Targets]]) -> None:
        for start in range(0, len(rows), self.batch_tokens):
            batch = rows[start : start + self.batch_tokens]
            wanted = (targets for _, targets in batch if targets)
            for logits, targets in zip(self.decode_rows([row for row, _ in batch]), wanted, strict=True):
                add_scores(logits, targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("pairs", type=Path)
    for name in ("--context-tokens", "--batch-tokens", "--sequences"):
        parser.add_argument(name, type=int, required=True)
    args = llama_model.start(parser)
    scorer = Scorer(args)

    @cache
    def encode(text: str) -> list[int]:
        return llama_model.tokenize(scorer.vocab, text.encode(), add_special=True, parse_special=True)

    try:
        results: list[Continuation | None] = []
        by_context = defaultdict(list)
        for context, text in json.loads(args.pairs.read_bytes()):
            parts = encode_pair(encode, context, text, args.context_tokens)
            results.append(continuation := Continuation(parts[1]) if parts else None)
            if parts and continuation:
                by_context[tuple(parts[0])].append(continuation)
        trees = plant_trees(by_context, args.context_tokens, args.sequences)
        # Attention runs over the whole cache, so a pass is kept short.
        passes = list(gather_passes(trees, min(args.batch_tokens, args.context_tokens), args.sequences))
        for done, together in enumerate(passes):
            print(f"[{done}/{len(passes)}]", flush=True)
            scorer.score(together)
    finally:
        scorer.close()
    Path("result.json").write_text(json.dumps([each and (each.log_likelihood, each.is_greedy) for each in results]))


if __name__ == "__main__":
    main()
