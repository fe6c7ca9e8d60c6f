"""The source's tensors, under the names that an export gives them."""

from collections.abc import Mapping

from quantship.source.checkpoint import Checkpoint
from quantship.source.selection import matching
from quantship.variant.modelopt.tensors import Tensor, read_tensors


def side_files(checkpoint: Checkpoint) -> list[str]:
    """Weights that transformers does not load, such as mtp.safetensors. An export holds them as they are."""
    return [name for name in matching(checkpoint.sha256, ["*.safetensors"]) if name not in checkpoint.source.weights]


def read_originals(checkpoint: Checkpoint, exported: Mapping[str, Tensor]) -> dict[str, Tensor]:
    beside: dict[str, Tensor] = {}
    for name in side_files(checkpoint):
        beside |= read_tensors([checkpoint.path(name)])
    return beside | _as_exported(read_tensors(checkpoint.path(name) for name in checkpoint.source.weights), exported)


def _as_exported(source: Mapping[str, Tensor], exported: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """ModelOpt splits stacked experts, and names a bare model's tensors as those of one with a head."""
    prefixed = {name.partition(".")[2]: name for name in exported if name not in source}
    tensors: dict[str, Tensor] = {}
    for name, tensor in source.items():
        if name not in exported and len(tensor.shape) == 3 and ".experts." in name:
            tensors |= _split_experts(name, tensor)
        else:
            tensors[name if name in exported else prefixed.get(name, name)] = tensor
    return tensors


def _split_experts(name: str, stack: Tensor) -> dict[str, Tensor]:
    experts, _, projection = name.removesuffix(".weight").rpartition(".")
    parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
    count, rows, width = stack.shape
    matrices = stack.reshaped(count * len(parts), rows // len(parts), width)
    names = (f"{experts}.{index}.{part}.weight" for index in range(count) for part in parts)
    return {name: matrices.rows(at, at + 1).reshaped(*matrices.shape[1:]) for at, name in enumerate(names)}
