"""The variant names that a recipe or `--quant` can hold, and their canonical spelling.

The names are defined here because recipe validation needs them. Other code should ask the variant's Format instead.
"""

import functools
import re

import yaml

from quantship.core.files import CONFIGS
from quantship.core.models import Frozen
from quantship.core.text_files import read_text

BASELINE = "BF16"
NVFP4 = "NVFP4"
FP8 = "FP8"
CHECKPOINT_VARIANTS = (NVFP4, FP8)
"""The variants without tuning that ModelOpt exports as checkpoint folders for vLLM."""
NVFP4_GGUF = "NVFP4_GGUF"
"""The NVFP4 checkpoint, repacked as a GGUF by llama.cpp's converter."""
FP8_GGUF = "FP8_GGUF"
"""The FP8 checkpoint, repacked as a GGUF. It is only tested as a stand-in for the checkpoint, and never released."""
MODELOPT_VARIANTS = (*CHECKPOINT_VARIANTS, NVFP4_GGUF)
TUNED = "tuned:"
"""The prefix of a tuned variant's name. The tuning goal follows it, as in `tuned:Q4_K_M`."""
TUNED_NVFP4 = TUNED + NVFP4
"""A checkpoint with a scheme for each layer. A size may follow, as in `tuned:NVFP4:20GiB`."""
_LEAST_TUNED_BITS = 2.8  # a tuned layout has no type below Q2_K
_ALIASES = {"Q2": "Q2_K", "Q6": "Q6_K", "Q8": "Q8_0"} | {
    f"Q{bits}{suffix}": f"Q{bits}_K_M" for bits in (3, 4, 5) for suffix in ("", "_K")
}


def is_tuned_nvfp4(name: str) -> bool:
    return f"{name}:".startswith(f"{TUNED_NVFP4}:")


def is_tuned_gguf(name: str) -> bool:
    return name.startswith(TUNED) and not is_tuned_nvfp4(name)


def is_checkpoint(name: str) -> bool:
    """Whether ModelOpt exports the variant as a folder. Every other variant is a GGUF."""
    return name in CHECKPOINT_VARIANTS or is_tuned_nvfp4(name)


def label_checkpoint(name: str) -> str:
    """Return a checkpoint variant's suffix for folders and repos, as NVFP4 or NVFP4-tuned-20GiB."""
    return name.replace(TUNED_NVFP4, f"{NVFP4}-tuned").replace(":", "-")


def remove_tuning(name: str) -> str:
    """Return the variant whose settings in a recipe also hold for this one, as Q4_K_M's do for tuned:Q4_K_M."""
    return NVFP4 if is_tuned_nvfp4(name) else name.removeprefix(TUNED)


def add_tuning(name: str) -> str:
    """Return the tuned form of a variant, or the variant itself if it has none."""
    kind = pinned_types().get(name)
    return TUNED + name if name == NVFP4 or (kind and not kind.experts and _LEAST_TUNED_BITS < kind.bits < 16) else name


def canonical_name(name: str) -> str:
    if (words := "".join(name.lower().split())).startswith(TUNED):
        return TUNED + _canonical_goal(words.removeprefix(TUNED))
    name = name.strip().upper().replace("-", "_")
    return _ALIASES.get(name, name)


def _canonical_goal(goal: str) -> str:
    if match := re.fullmatch(r"nvfp4[:@=](.*)", goal):
        return f"{NVFP4}:{_canonical_goal(match[1])}"
    if "@" not in goal and not re.match(r"[\d.]|kld|tuned", goal):
        return canonical_name(goal)
    goal = re.sub(r"^kld(<=|<|:|=)?", "kld=", goal.replace("_", "-"))
    goal = re.sub(r"(?<=@)(\d{1,6})k$", lambda match: str(1024 * int(match[1])), goal)
    return re.sub(r"(?<=\d)([kmgt])(i?)b?(?![\w-])", lambda match: f"{match[1].upper()}{match[2]}B", goal)


class QuantType(Frozen):
    """A llama.cpp quantization type. configs/gguf-types.yaml explains the fields."""

    bits: float
    narrow: float
    output: float = 6.5625
    experts: float | None = None
    needs_imatrix: bool = False


@functools.cache
def pinned_types() -> dict[str, QuantType]:
    """Return the quantization types of the pinned llama.cpp, by name."""
    table = yaml.safe_load(read_text(CONFIGS / "gguf-types.yaml"))
    return {name: QuantType.model_validate(fields) for name, fields in table.items()}
