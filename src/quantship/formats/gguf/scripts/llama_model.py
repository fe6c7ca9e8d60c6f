"""Loads a GGUF through llama-cpp-python, for the scripts that need its logits."""

import argparse
import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np

from quantship.source.scripts.divergence import Array

# The KV cache types that llama-server accepts, with ggml's numbers for them.
_CACHE_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "iq4_nl": 20, "bf16": 30}


def start(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the script's arguments together with the flags that place the model, and start llama.cpp."""
    for name in ("--cache-type-k", "--cache-type-v"):
        parser.add_argument(name, choices=_CACHE_TYPES, default="f16")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("-ngl", "--n-gpu-layers", type=int, default=-1)
    parser.add_argument("-ts", "--tensor-split")
    parser.add_argument("--no-op-offload", action="store_true")
    llama_cpp.llama_log_set(llama_cpp.llama_log_callback(), None)  # back to llama.cpp's own logger
    llama_cpp.llama_backend_init()
    return parser.parse_args()


def load_model(path: Path, params: Any) -> Any:
    if not (model := llama_cpp.llama_model_load_from_file(os.fsencode(path), params)):
        raise SystemExit("The model did not load.")
    return model


def tokenize(vocab: Any, text: bytes, *, add_special: bool, parse_special: bool) -> list[int]:
    buffer = (llama_cpp.llama_token * (len(text) + 8))()
    length = llama_cpp.llama_tokenize(vocab, text, len(text), buffer, len(buffer), add_special, parse_special)
    return list(buffer[:length])


class Row(NamedTuple):
    """One token of a batch."""

    token: int
    position: int
    sequence: int
    has_logits: bool


class Model:
    def __init__(self, args: argparse.Namespace, context_tokens: int, batch_tokens: int, sequences: int = 1) -> None:
        model_params = llama_cpp.llama_model_default_params()
        model_params.n_gpu_layers = args.n_gpu_layers
        model_params.use_extra_bufts = os.environ.get("LLAMA_ARG_REPACK") != "0"  # as llama.cpp's tools read it
        if args.tensor_split:
            shares = (ctypes.c_float * llama_cpp.llama_max_devices())(*map(float, args.tensor_split.split(",")))
            model_params.tensor_split = shares
        self.model = load_model(args.model, model_params)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = context_tokens, batch_tokens, batch_tokens
        params.n_threads = params.n_threads_batch = self.threads = args.threads
        if sequences > 1:
            params.n_seq_max, params.kv_unified = sequences, True
        params.op_offload = not args.no_op_offload
        params.type_k, params.type_v = _CACHE_TYPES[args.cache_type_k], _CACHE_TYPES[args.cache_type_v]
        self.context = llama_cpp.llama_init_from_model(self.model, params)
        if not self.context:
            raise SystemExit("llama.cpp could not create a context for the model.")
        self.memory = llama_cpp.llama_get_memory(self.context)
        self.vocab = llama_cpp.llama_model_get_vocab(self.model)
        self.vocab_size = int(llama_cpp.llama_vocab_n_tokens(self.vocab))
        self._batch = llama_cpp.llama_batch_init(batch_tokens, 0, 1)

    def close(self) -> None:
        """Metal aborts a process that exits with a model still loaded."""
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)

    def decode(self, tokens: Sequence[int], first_output: int, first_position: int = 0) -> Array:
        """Return the logits from position `first_output` on. They are llama.cpp's buffer, which each call reuses."""
        positions = enumerate(tokens, first_position)
        return self.decode_rows([Row(token, position, 0, position >= first_output) for position, token in positions])

    def decode_rows(self, batch_rows: Sequence[Row]) -> Array:
        batch = self._batch
        batch.n_tokens = len(batch_rows)
        for index, row in enumerate(batch_rows):
            batch.token[index], batch.pos[index], batch.logits[index] = row.token, row.position, row.has_logits
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, row.sequence
        if status := llama_cpp.llama_decode(self.context, batch):
            raise SystemExit(f"llama_decode returned {status}.")
        if not (rows := sum(row.has_logits for row in batch_rows)):
            return np.empty((0, self.vocab_size), np.float32)
        pointer = ctypes.cast(llama_cpp.llama_get_logits(self.context), ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(pointer, [rows, self.vocab_size])
