"""Usage: round_tensors.py REQUEST. Rounds matrices with compensation, over the same tensors in a quantized GGUF."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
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
    torch.set_num_threads(request["threads"])
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with Path(request["file"]).open("r+b") as file:
        for number, job in enumerate(request["tensors"]):
            print(f"[{number}/{len(request['tensors'])}]", flush=True)
            kind, matrix = block_formats.FORMATS[job["type"]], gguf_rows.Matrix(**job["matrix"])
            for numbers, rounded in _slabs(kind, matrix, gptq.Factors.load(Path(job["factors"]), device), device):
                for row, data in zip(numbers, block_packing.pack(kind, rounded), strict=True):
                    file.seek(job["offset"] + row * len(data))
                    file.write(data)


def _slabs(
    kind: block_formats.Format, matrix: gguf_rows.Matrix, factors: gptq.Factors, device: Any
) -> Iterator[tuple[Sequence[int], block_formats.Rounded]]:
    for factor in factors.rows:
        rows = matrix.take(factor.order.tolist()).to(device).float()
        yield from ((own.tolist(), each) for own, each in gptq.round_slabs(kind, rows, factor, factors.columns))
    if not factors.rows:
        most = max(1, _SLAB_WEIGHTS // matrix.width)
        count = math.ceil(matrix.rows / math.ceil(matrix.rows / (most if device.type == "cuda" else min(most, _CPU_ROWS))))
        for first in range(0, matrix.rows, count):
            rows = matrix.read(first, count).to(device).float()
            yield range(first, first + len(rows)), gptq.round_rows(kind, rows, factors.columns)[0]


if __name__ == "__main__":
    with torch.inference_mode():
        main(json.loads(Path(sys.argv[1]).read_bytes()))
