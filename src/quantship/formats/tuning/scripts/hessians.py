"""Collects the Hessians that GPTQ rounding needs, X'X of a matrix's inputs X, for a dense matrix and for experts."""

import io
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from quantship.formats.tuning.scripts.gptq import Factor, factorize

Tensor = Any
_STRIP = 512
# An expert's Hessian is shrunk toward its layer's, which counts as this many of its own tokens for each column.
_PRIOR_TOKENS_PER_COLUMN = 2
_LAYER_TOKENS = 16384
_LEAST_SAMPLE_VALUES = 1 << 26
_LARGEST_HALF = 65504
_SLAB_WEIGHTS, _GPU_SLAB_WEIGHTS = 1 << 23, 1 << 26
WIDEST_BLOCK = 4096


def choose_fastest_dtype(device: Any) -> Any:
    """Use bfloat16 only with hardware support; emulated, it is many times slower."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def split_width(width: int, most: int) -> list[int]:
    """Split `width` into near-equal blocks of at most `most` columns. All but the last are multiples of 32."""
    count, (groups, rest) = -(-width // most), divmod(width, 32)
    return [32 * (groups // count + (at < groups % count)) + rest * (at == count - 1) for at in range(count)]


class Hessian:
    """A dense matrix's Hessian, as diagonal blocks of at most `block` columns."""

    def __init__(self, width: int, block: int, device: Any, dtype: Any) -> None:
        self.dtype, self.tokens = dtype, 0
        self.blocks = [torch.zeros(each, each, device=device) for each in split_width(width, block)]
        """Only their upper triangles are complete, which saves nearly half of the work."""

    def add(self, vectors: Tensor, _expert: int = 0) -> None:
        self.tokens += len(vectors)
        for block, part in zip(self.blocks, vectors.to(self.dtype).split(list(map(len, self.blocks)), 1), strict=True):
            for at in range(0, len(block), _STRIP):
                block[at : at + _STRIP, at:] += part[:, at : at + _STRIP].T @ part[:, at:]

    def join(self, other: "Hessian") -> None:
        """Add the Hessian of another use of the matrix on the same tokens."""
        for own, more in zip(self.blocks, other.blocks, strict=True):
            own += more

    def complete(self) -> Iterator[Tensor]:
        return (block.triu() + block.triu(1).T for block in self.blocks)

    def factorize(self, _experts: range = range(1), caution: float = 1) -> list[Factor]:
        return [factorize(block[None], self.tokens, caution) for block in self.complete()]


class ExpertHessians:
    """The Hessians of one projection of a layer's experts, kept as samples of their inputs in main memory.

    Hundreds of Hessians would be several times as large as the weights. The samples are at most as large.
    """

    def __init__(self, shape: tuple[int, ...], block: int, device: Any, dtype: Any) -> None:
        experts, rows, self.width = shape
        self.block, self.device, self.dtype = block, device, dtype
        self.samples: list[list[Tensor]] = [[] for _ in range(experts)]
        self._room = [max(rows, _LEAST_SAMPLE_VALUES // (experts * self.width))] * experts

    def add(self, vectors: Tensor, expert: int) -> None:
        if len(kept := vectors[: self._room[expert]]):
            self.samples[expert].append(kept.to("cpu", torch.bfloat16, copy=True))
            self._room[expert] -= len(kept)

    def factorize(self, experts: range, caution: float = 1) -> list[Factor]:
        return [factorize(blocks, self._layer.tokens, caution) for blocks in self._shrink(experts)]

    def estimate_gain(self, expert: int) -> float:
        """Return the share of the cost of rounding that compensation leaves."""
        blocks = list(self._shrink(range(expert, expert + 1)))
        costs = sum(float(factorize(block, self._layer.tokens).costs.sum()) for block in blocks)
        return min(1, costs / max(1e-30, sum(float(block[0].trace()) for block in blocks)))

    def save(self, path: Path) -> None:
        for parts in filter(None, self.samples):
            parts[:] = [torch.cat(parts)]
        save_tensors({"samples": self.samples, "block": self.block}, path)

    @cached_property
    def _layer(self) -> Hessian:
        tokens = sum(len(part) for parts in self.samples for part in parts)
        return self._sum(range(len(self.samples)), max(1, tokens // _LAYER_TOKENS))

    def _shrink(self, experts: range) -> Iterator[Tensor]:
        own = [self._sum(range(expert, expert + 1)).complete() for expert in experts]
        for shared, *blocks in zip(self._layer.complete(), *own, strict=True):
            weight = _PRIOR_TOKENS_PER_COLUMN * len(shared) / max(1, self._layer.tokens)
            yield torch.stack(blocks).add_(shared, alpha=weight)

    def _sum(self, experts: range, stride: int = 1) -> Hessian:
        hessian = Hessian(self.width, self.block, self.device, self.dtype)
        for parts in filter(None, (self.samples[expert] for expert in experts)):
            hessian.add(torch.cat(parts)[::stride].to(self.device))
        return hessian


def make_hessians(shape: tuple[int, ...], block: int, device: Any, dtype: Any) -> Hessian | ExpertHessians:
    """`shape` is [experts, rows, width], with one expert for a dense matrix."""
    return Hessian(shape[2], block, device, dtype) if shape[0] == 1 else ExpertHessians(shape, block, device, dtype)


def split_rounding(shape: tuple[int, ...], device: Any, cpu_rows: int) -> Iterator[tuple[range, list[slice]]]:
    """Yield batches of experts, each with the slabs of rows in which to round it.

    On a CPU, few rows at a time keep a group's candidates in cache. On a GPU, many rows mean fewer kernel launches.
    """
    experts, rows, width = shape
    most_weights = _SLAB_WEIGHTS if device.type == "cpu" else _GPU_SLAB_WEIGHTS
    most_rows = max(1, min(most_weights // width, cpu_rows if device.type == "cpu" else experts * rows))
    batch = max(1, min(most_rows // rows, most_weights // (width * min(width, WIDEST_BLOCK))))
    count = -(-rows // -(-rows // most_rows))
    for first in range(0, experts, batch):
        yield range(first, min(experts, first + batch)), [slice(at, at + count) for at in range(0, rows, count)]


def save_factors(factors: list[Factor], path: Path) -> None:
    halves = (each.feedback.clamp(-_LARGEST_HALF, _LARGEST_HALF).half() for each in factors)
    save_tensors([vars(each) | {"feedback": half} for each, half in zip(factors, halves, strict=True)], path)


def load_factors(path: Path, shape: tuple[int, ...], device: Any) -> Callable[[range], list[Factor]]:
    """Read a dense matrix's factors or its experts' samples. Return a function that gives some experts' factors."""
    if shape[0] == 1:
        factors = [Factor(**fields | {"feedback": fields["feedback"].float()}) for fields in torch.load(path, device)]
        return lambda _: factors
    saved = torch.load(path, mmap=True)
    hessians = ExpertHessians(shape, saved["block"], device, choose_fastest_dtype(device))
    hessians.samples = saved["samples"]
    return hessians.factorize


def save_tensors(value: object, path: Path) -> None:
    """Like torch.save, but a full disk raises OSError instead of an obscure error about a stream position."""
    torch.save(value, data := io.BytesIO())
    path.write_bytes(data.getbuffer())
