"""Loads a checkpoint in transformers, without accelerate, and runs a script's work on it."""

import json
import math
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers

from quantship.source.scripts import quoting

Request = dict[str, Any]
# The rest of a device is for activations.
SHARE_FOR_WEIGHTS = 0.7
# These errors depend on the machine's free memory, GPU or disk, so they are not cached as results.
_SHORTAGES = ("memory", "start new thread", "CUDA error", "on the same device", "No space left", "quota exceeded")
FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class UnknownArchitectureError(Exception):
    pass


class UnsuitedError(Exception):
    """transformers runs the model, but the script's method does not suit it."""


class NotEmulableError(Exception):
    """transformers runs the model, but not in a way that lets a script emulate its quantized arithmetic."""


_REFUSALS = {
    UnknownArchitectureError: "architecture",
    ImportError: "package",
    UnsuitedError: "method",
    NotEmulableError: "emulation",
}


def device() -> Any:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_own_code(checkpoint: Path) -> bool:
    """Whether the model needs custom code, because transformers has no class for its model_type."""
    return json.loads((checkpoint / "config.json").read_bytes()).get("model_type") not in transformers.CONFIG_MAPPING


def require_known_architecture(checkpoint: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_bytes())
    if has_own_code(checkpoint) and not config.get("auto_map"):
        raise UnknownArchitectureError(f"version {transformers.__version__} has no {config.get('model_type')}")


def choose_class(checkpoint: Path, allow_code: bool) -> tuple[Any, dict[str, Any]]:
    """Return the class of a model that generates text, and the options for its `from_pretrained`.

    transformers' own class is preferred: a checkpoint's code was most often written for an older transformers.
    """
    require_known_architecture(checkpoint)
    if has_own_code(checkpoint):
        return transformers.AutoModelForCausalLM, {"trust_remote_code": allow_code}
    config = json.loads((checkpoint / "config.json").read_bytes())
    named = getattr(transformers, (config.get("architectures") or [""])[0], None)
    # The grouped kernels need a recent GPU and 16 bits, and ModelOpt handles every architecture in the plain loop.
    options = {"trust_remote_code": False, "experts_implementation": "eager"}
    return (named if hasattr(named, "generate") else transformers.AutoModelForCausalLM), options


def load(checkpoint: Path, request: Request, dtype: Any = None) -> Any:
    """Load a model that generates text, on the CPU."""
    model_class, options = choose_class(checkpoint, request["allow_code"])
    dtype = dtype or choose_dtype(checkpoint, request)
    model, report = model_class.from_pretrained(checkpoint, dtype=dtype, output_loading_info=True, **options)
    require_all_weights(report)
    return model.eval()


def choose_dtype(checkpoint: Path, request: Request) -> Any:
    """Return float32 if the whole model fits in memory in that, and otherwise its stored dtype."""
    fits = 2 * request["weight_bytes"] <= SHARE_FOR_WEIGHTS * request["memory"]
    return torch.float32 if fits else _stored_dtype(checkpoint)


def _stored_dtype(checkpoint: Path) -> Any:
    """Return the weights' actual dtype. With the config's, transformers might copy weights instead of mapping them."""
    counts = Counter[str]()
    for path in checkpoint.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            for tensor in map(file.get_slice, file.keys()):
                counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    return FLOATS.get(max(counts, key=counts.__getitem__, default=""), "auto")


def require_all_weights(report: dict[str, Any]) -> None:
    """Fail on missing weights, which transformers would initialize at random."""
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the checkpoint has no weights for {missing[0]}")


def has_gpu_room(weight_bytes: int, memory_bytes: int) -> bool:
    return bool(torch.cuda.is_available() and weight_bytes <= SHARE_FOR_WEIGHTS * count_free_gpu_bytes(memory_bytes))


def count_free_gpu_bytes(memory_bytes: int, index: int = 0) -> int:
    """An integrated GPU has the free main memory, `memory_bytes`. CUDA would count the page cache there as taken."""
    if torch.cuda.get_device_properties(index).is_integrated:
        return memory_bytes
    return int(torch.cuda.mem_get_info(index)[0])


def layers_of(module: Any) -> Iterator[Any]:
    """Yield the decoder layers: the members of the outermost ModuleLists."""
    for child in module.children():
        is_layer = isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList)
        yield from [child] if is_layer else layers_of(child)


def is_shortage(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(words in str(error) for words in _SHORTAGES)


def run(work: Callable[[Path, Request], dict[str, Any]]) -> None:
    """Run `work` as SCRIPT CHECKPOINT REQUEST, and write its result, or transformers' error, to result.json."""
    checkpoint, request = Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_bytes())
    torch.set_num_threads(request["threads"])
    try:
        with torch.no_grad():
            result = work(checkpoint, request)
    except Exception as error:
        if is_shortage(error):
            raise
        traceback.print_exc()
        kind = next((name for known, name in _REFUSALS.items() if isinstance(error, known)), "other")
        result = {"refusal": quoting.quote_error(error, checkpoint.parent), "kind": kind}
    Path("result.json").write_text(json.dumps(result))
