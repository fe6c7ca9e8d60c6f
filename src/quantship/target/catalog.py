"""The kinds of machine that a recipe can name."""

import functools
import re

import yaml

from quantship.frozen import Frozen
from quantship.locations import CONFIGS
from quantship.target.machine import Machine
from quantship.text_files import read_text

CPU, APPLE_SILICON = "cpu", "apple-silicon"


class Target(Frozen):
    """configs/targets.yaml explains the fields."""

    gpu: str | None = None
    memory_gib: float | None = None
    unified_memory: bool = False
    bandwidth_gb_s: float | None = None
    native_fp4: bool = False
    vllm_hardware: str | None = None
    prompt_lengths: tuple[int, ...] = (128, 2048, 8192)
    streams: tuple[int, ...] = (4, 16, 64)


@functools.cache
def known_targets() -> dict[str, Target]:
    table = yaml.safe_load(read_text(CONFIGS / "targets.yaml"))
    return {name: Target.model_validate(fields) for name, fields in table.items()}


def target_of(machine: Machine) -> str:
    """A GPU that is not in the catalog goes by its own name."""
    if not machine.gpus:
        return APPLE_SILICON if machine.platform == "darwin-arm64" else CPU
    return "+".join(sorted({_target_of_gpu(gpu.name) for gpu in machine.gpus}))


def _target_of_gpu(name: str) -> str:
    model = re.sub(r"^(NVIDIA |GeForce )+", "", name)
    known = (key for key, target in known_targets().items() if target.gpu and re.fullmatch(target.gpu, model))
    return device_label(name) if "MIG" in model else next(known, device_label(name))


def device_label(name: str) -> str:
    return re.sub(r"\W+", "-", name.lower()).removeprefix("nvidia-").strip("-")
