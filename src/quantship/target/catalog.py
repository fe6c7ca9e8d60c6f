"""The kinds of machine that a recipe can name."""

import functools
import re

import yaml

from quantship.frozen import Frozen
from quantship.locations import CONFIGS
from quantship.target.machine import Machine
from quantship.text_files import read_text

CPU = "cpu"


class Target(Frozen):
    """configs/targets.yaml explains the fields."""

    gpu: str | None = None
    vllm_hardware: str | None = None


@functools.cache
def known_targets() -> dict[str, Target]:
    table = yaml.safe_load(read_text(CONFIGS / "targets.yaml"))
    return {name: Target.model_validate(fields) for name, fields in table.items()}


def target_of(machine: Machine) -> str:
    """A GPU that is not in the catalog goes by its own name."""
    if not machine.gpus:
        return CPU
    gpu = machine.gpus[0].name
    known = (name for name, target in known_targets().items() if target.gpu and re.search(rf"\b{target.gpu}\b", gpu))
    return next(known, device_label(gpu))


def device_label(name: str) -> str:
    return re.sub(r"\W+", "-", name.lower()).removeprefix("nvidia-").strip("-")
