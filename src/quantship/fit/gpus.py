"""The GPUs that a request names, or those of this machine."""

import re
from dataclasses import dataclass

from quantship.errors import InputError, did_you_mean
from quantship.target.catalog import APPLE_SILICON, CPU, known_targets, target_of
from quantship.target.machine import Machine
from quantship.units import GIB, MIB

_MAX_GPUS = 128
METAL_SHARE = 2 / 3  # the least of its memory that macOS lets the GPU use
# A GPU that is sold with 24 GB has 24 GiB.
_UNITS = {"m": MIB, "g": GIB, "t": 1024 * GIB}
_SIZE = re.compile(r"(?P<number>\d+(\.\d+)?) *(?P<unit>[mgt])(i?b)?")
_GROUP = re.compile(r"((?P<count>\d+) *[x*\N{MULTIPLICATION SIGN}] *)?(?P<kind>.*)")
_EXAMPLES = "Write it as 24GiB, 8x24GiB, 2x24GiB,1x16GiB or 4xh100."


@dataclass(frozen=True)
class Device:
    name: str
    memory_bytes: int
    is_unified: bool = False
    """It shares its memory with the host."""
    host_only_bytes: int = 0
    """What such a host has on top."""


def parse_size(text: str, option: str) -> int:
    if text.strip() == "0":
        return 0
    if not (match := _SIZE.fullmatch(text.strip().lower())):
        raise InputError(f"{option} {text} is no size.", "Write it with its unit, as 512MiB or 1.5GiB.")
    return round(float(match["number"]) * _UNITS[match["unit"]])


def parse_gpus(text: str) -> list[Device]:
    """`cpu` stands for none."""
    if text.strip().lower() == CPU:
        return []
    devices: list[Device] = []
    for group in re.split(r"[,+]", text.lower()):
        match = _GROUP.fullmatch(" ".join(group.split()))
        assert match
        count = int((match["count"] or "1")[:9])
        if not 0 < count <= _MAX_GPUS - len(devices):
            raise InputError(f"--gpus {text} is not between 1 and {_MAX_GPUS} GPUs.", _EXAMPLES)
        devices += [_device(match["kind"])] * count
    return devices


def gpus_of(machine: Machine) -> list[Device]:
    if target_of(machine) == APPLE_SILICON:
        own = int(METAL_SHARE * machine.memory_bytes)
        return [Device(machine.cpu, own, is_unified=True, host_only_bytes=machine.memory_bytes - own)]
    return [Device(gpu.name, gpu.memory_bytes or machine.memory_bytes, not gpu.memory_bytes) for gpu in machine.gpus]


def _device(kind: str) -> Device:
    if _SIZE.fullmatch(kind):
        if not (size := parse_size(kind, "--gpus")):
            raise InputError(f"--gpus names a GPU of {kind}.", _EXAMPLES)
        return Device("GPU", size)
    targets = {name: target for name, target in known_targets().items() if target.memory_gib}
    for name, target in targets.items():
        if re.sub(r"[\W_]", "", kind) in (name.replace("-", ""), name.removeprefix("rtx-")):
            return Device(name, round((target.memory_gib or 0) * GIB), target.unified_memory)
    raise InputError(
        f"--gpus names {kind or 'nothing'}, which is no size with a unit, and no GPU of a known size.",
        f"{did_you_mean(kind, targets)}{_EXAMPLES} The known ones are {', '.join(targets)}.",
    )
