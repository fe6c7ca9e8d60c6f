"""Samples passages from a GGUF, each from a random first word, through llama-cpp-python. Writes generated.txt.

Without a prompt, a model writes text like that of its training, in the languages and subjects of its vocabulary.
"""

import argparse
import ctypes
from pathlib import Path

import llama_cpp
import numpy as np

from quantship.formats.gguf.scripts import llama_model
from quantship.formats.gguf.scripts.llama_model import Row
from quantship.source.scripts.divergence import Array

_TOP_TOKENS = 1000
_LONGEST_PIECE = 1024


class Writer(llama_model.Model):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args, args.sequences * args.passage_tokens, args.sequences, args.sequences)
        self.sequences, self.passage_tokens = args.sequences, args.passage_tokens
        self.random = np.random.default_rng(0)
        self.pieces = list(map(self._spell, range(self.vocab_size)))
        """Each token's text. A control token has none."""
        self.is_control = np.array([not piece for piece in self.pieces])
        self.words = [token for token, piece in enumerate(self.pieces) if _is_word(piece)]
        self.start = [llama_cpp.llama_vocab_bos(self.vocab)] if llama_cpp.llama_vocab_get_add_bos(self.vocab) else []

    def write(self) -> list[str]:
        """Write one passage in each sequence."""
        llama_cpp.llama_memory_clear(self.memory, False)
        firsts = self.random.choice(self.words or self.vocab_size, self.sequences)
        passages = [[*self.start, int(first)] for first in firsts]
        for position in range(self.passage_tokens):
            is_last = position == len(passages[0]) - 1
            rows = [Row(passage[position], position, number, is_last) for number, passage in enumerate(passages)]
            for passage, logits in zip(passages, self.decode_rows(rows), strict=False):
                passage.append(self._sample(logits))
        return [b"".join(self.pieces[token] for token in each).decode(errors="ignore").strip() for each in passages]

    def _sample(self, logits: Array) -> int:
        logits[self.is_control] = -np.inf
        top = np.argpartition(logits, -min(_TOP_TOKENS, len(logits)))[-_TOP_TOKENS:]
        return int(top[np.argmax(logits[top] + self.random.gumbel(size=len(top)))])

    def _spell(self, token: int) -> bytes:
        buffer = ctypes.create_string_buffer(_LONGEST_PIECE)
        length = llama_cpp.llama_token_to_piece(self.vocab, token, buffer, len(buffer), 0, False)
        return buffer.raw[: max(0, length)]


def _is_word(piece: bytes) -> bool:
    word = piece.decode(errors="replace").strip()
    return len(word) > 1 and word.isalpha() and not word[0].islower()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    for name in ("--batches", "--sequences", "--passage-tokens"):
        parser.add_argument(name, type=int, required=True)
    args = llama_model.start(parser)
    writer, passages = Writer(args), []
    try:
        for done in range(args.batches):
            print(f"[{done}/{args.batches}]", flush=True)
            passages += writer.write()
    finally:
        writer.close()
    Path("generated.txt").write_bytes("\n\n".join(passages).encode())


if __name__ == "__main__":
    main()
