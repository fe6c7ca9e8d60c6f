"""Cuts calibration text into chunks and batches, and speeds up 16-bit products on a CPU."""

import itertools
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoTokenizer

HALF = (torch.bfloat16, torch.float16)
PRODUCTS = ("linear", "matmul", "__matmul__", "bmm", "conv1d", "scaled_dot_product_attention")
# Each expert costs a few kernel launches for every batch, so a GPU reads several chunks at once.
_GPU_BATCH_CHUNKS = 8
_LEAST_FAST_TOKENS = 256


class Float32Products(TorchFunctionMode):  # type: ignore[misc]
    """Runs 16-bit matrix products in float32, which most CPUs do far faster. Only the operands are converted."""

    def __init__(self, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_product = self.enabled and getattr(function, "__name__", "") in PRODUCTS and "out" not in kwargs
        if not (is_product and args and args[0].dtype in HALF):
            return function(*args, **kwargs)
        if _has_fast_kernel(function, args[0]):
            return function(*args, **kwargs)
        result = function(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()})
        return result.to(args[0].dtype)


def _has_fast_kernel(function: Any, inputs: Any) -> bool:
    """Some CPUs multiply faster in bfloat16, but compile a kernel for each shape. Experts have many shapes."""
    is_whole_chunk = function.__name__ == "linear" and inputs.dim() == 3 and inputs.shape[1] >= _LEAST_FAST_TOKENS
    return is_whole_chunk and inputs.dtype == torch.bfloat16 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def widened(value: Any) -> Any:
    return value.float() if torch.is_tensor(value) and value.dtype in HALF else value


def read_chunks(checkpoint: Path, text: dict[str, Any], allow_code: bool) -> list[list[int]]:
    """Tokenize and chunk the text as llama-imatrix does: each chunk starts with BOS if the tokenizer adds one."""
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=allow_code)
    ids = tokenizer.encode(Path(text["path"]).read_bytes().decode(), add_special_tokens=False)
    return cut_into_chunks(tokenizer, ids, text["chunk_tokens"])[: text["most_chunks"]]


def cut_into_chunks(tokenizer: Any, ids: list[int], size: int) -> list[list[int]]:
    start = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
    return [(start + ids[at : at + size])[:size] for at in range(0, len(ids), size)]


def group_into_batches(model: Any, chunks: list[list[int]]) -> list[list[list[int]]]:
    # Llama 4 runs every token through every expert, so one chunk is already large.
    is_batched = model.device.type == "cuda" and not model.config.model_type.startswith("llama4")
    size = _GPU_BATCH_CHUNKS if is_batched else 1
    runs = [list(run) for _, run in itertools.groupby(chunks, len)]
    return [run[at : at + size] for run in runs for at in range(0, len(run), size)]
