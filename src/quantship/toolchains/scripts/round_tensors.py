"""Usage: round_tensors.py REQUEST. Rounds matrices with compensation, over the same tensors in a quantized GGUF."""

import json
import math
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from quantship.toolchains.scripts import block_formats, block_packing, gguf_rows, gptq
else:
    import block_formats
    import block_packing
    import gguf_rows
    import gptq

# A processor wants the candidates of a group in its cache, and a GPU wants few launches.
_CPU_ROWS, _SLAB_WEIGHTS = 512, 1 << 25


def main(request: dict[str, Any]) -> None:
    jobs, work = request["tensors"], partial(round_tensor, Path(request["file"]))
    # The steps are too small for threads.
    is_alone = torch.cuda.is_available() or request["processes"] == 1
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with (
        nullcontext()
        if is_alone
        else ProcessPoolExecutor(request["processes"], context, _end_with, (os.getpid(),)) as pool
    ):
        for number, _ in enumerate((pool.map if pool else map)(work, jobs), 1):
            print(f"[{number}/{len(jobs)}]")


def round_tensor(path: Path, job: dict[str, Any]) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, matrix = block_formats.FORMATS[job["type"]], gguf_rows.Matrix(**job["matrix"])
    with torch.inference_mode(), path.open("r+b") as file:
        for numbers, rounded in _slabs(kind, matrix, gptq.Factors.load(Path(job["factors"]), device), device):
            for row, data in zip(numbers, block_packing.pack(kind, rounded), strict=True):
                file.seek(job["offset"] + row * len(data))
                file.write(data)


def _end_with(parent: int) -> None:
    """A worker would outlive a parent that is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _slabs(
    kind: block_formats.Format, matrix: gguf_rows.Matrix, factors: gptq.Factors, device: Any
) -> Iterator[tuple[Sequence[int], block_formats.Rounded]]:
    for factor in factors.rows:
        rows = matrix.take(factor.order.tolist()).to(device).float()
        yield from ((own.tolist(), each) for own, each in gptq.round_slabs(kind, rows, factor, factors.columns))
    if not factors.rows:
        most = max(1, _SLAB_WEIGHTS // matrix.width)
        count = math.ceil(
            matrix.rows / math.ceil(matrix.rows / (most if device.type == "cuda" else min(most, _CPU_ROWS)))
        )
        for first in range(0, matrix.rows, count):
            rows = matrix.read(first, count).to(device).float()
            yield range(first, first + len(rows)), gptq.round_rows(kind, rows, factors.columns)[0]


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()))
