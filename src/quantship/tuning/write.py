"""Makes a file of a layout. llama-quantize writes all of it, and the matrices that have a Hessian are rounded again."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

from quantship.files import sha256_file
from quantship.process import Job
from quantship.store.step import StoredFile
from quantship.target.lock import cores, exclusive
from quantship.target.machine import this_machine
from quantship.tuning.catalog import UNQUANTIZED, bits_of, catalog
from quantship.tuning.menu import FLOATS, Layout, Menu
from quantship.tuning.record import layout_text
from quantship.tuning.tuner import Tuner
from quantship.variant.gguf.artifact import Artifact, read_parts
from quantship.variant.gguf.header import Tensor
from quantship.variant.gguf.quantize import run_quantizer

_TYPES, _REQUEST = "types.txt", "rounding.json"


@dataclass(frozen=True)
class Rounding:
    factors: Mapping[str, Path] = field(default_factory=dict)
    """Of each tensor's Hessian."""
    most_processes: int = 1

    def takes(self, name: str, type_name: str) -> bool:
        return name in self.factors and type_name in catalog().types and type_name != UNQUANTIZED

    def share_of(self, menu: Menu, layout: Layout) -> float:
        weights = {name: menu.baseline.tensors[name].weights for name, kind in layout.items() if kind not in FLOATS}
        return sum(count for name, count in weights.items() if self.takes(name, layout[name])) / max(
            1, sum(weights.values())
        )


def file_name(tuner: Tuner, words: str, layout: Layout) -> str:
    return f"{tuner.bf16.model}-{words}-{tuner.menu.bits_per_weight(layout):.2f}bpw.gguf"


def write_layout(
    tuner: Tuner, job: Job, layout: Layout, variant: str, words: str, rounding: Rounding | None = None, mix: str = ""
) -> Artifact:
    """Into the job's folder. `words` go into its name, and `mix` is the type that its header declares."""
    path, options = job.folder / file_name(tuner, words, layout), ["--tensor-type-file", _TYPES]
    (job.folder / _TYPES).write_text(layout_text(layout))
    with cores():
        run_quantizer(job, tuner.llama, tuner.bf16, path, mix or _mix(tuner.menu, layout), tuner.imatrix, options)
    (job.folder / _TYPES).unlink()
    written = read_parts([path]).tensors
    for name in (name for name, type_name in layout.items() if written[name].type_name != type_name):
        raise job.failure(f"llama-quantize gave {name} the type {written[name].type_name}, and not {layout[name]}.")
    if rounding:
        _round(
            tuner,
            job,
            path,
            [tensor for tensor in written.values() if rounding.takes(tensor.name, tensor.type_name)],
            rounding,
        )
    return replace(tuner.bf16, variant=variant, files=(StoredFile(path, path.stat().st_size, sha256_file(path)),))


def matrix_request(tensor: Tensor) -> dict[str, object]:
    """The fields of a Matrix in scripts/gguf_rows.py."""
    place = {"name": tensor.name, "path": str(tensor.path), "offset": tensor.offset}
    return {**place, "type": tensor.type_name, "rows": tensor.weights // tensor.shape[0], "width": tensor.shape[0]}


def _mix(menu: Menu, layout: Layout) -> str:
    """By the median weight of the layers."""
    layers = [(kind, name) for name, kind in layout.items() if name.startswith("blk.") and kind in catalog().types]
    layers.sort(key=lambda pair: bits_of(pair[0]))
    sums = list(accumulate(menu.baseline.tensors[name].weights for _, name in layers))
    median = next((kind for (kind, _), total in zip(layers, sums, strict=True) if 2 * total >= sums[-1]), UNQUANTIZED)
    return catalog().types[median].mix or median


def _round(tuner: Tuner, job: Job, path: Path, tensors: list[Tensor], rounding: Rounding) -> None:
    if not tensors:
        return
    jobs = [
        {
            "type": tensor.type_name,
            "offset": tensor.offset,
            "matrix": matrix_request(tuner.menu.baseline.tensors[tensor.name]),
            "factors": str(rounding.factors[tensor.name]),
        }
        for tensor in sorted(tensors, key=lambda tensor: -tensor.weights)
    ]
    with exclusive(bool(this_machine().gpus)):
        processes = min(tuner.llama.working_threads, rounding.most_processes)
        (job.folder / _REQUEST).write_text(json.dumps({"file": str(path), "processes": processes, "tensors": jobs}))
        tuner.llama.run_script(job, "round_tensors.py", [_REQUEST], {"OMP_NUM_THREADS": "1"})
    (job.folder / _REQUEST).unlink()
