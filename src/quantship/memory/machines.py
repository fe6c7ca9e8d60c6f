"""Describes the machine that `--gpus` names, for planning a release on a machine that this is not."""

import math

from quantship.core.machine import Gpu, Machine, TypicalMachine, known_targets, this_machine
from quantship.core.units import GIB, MIB
from quantship.memory.split import Device, parse_gpus

_LEAST_HOST_GIB, _CORES_PER_GPU = 64, 8


def machine_for(spec: str) -> Machine:
    """Return a machine with the GPUs of `spec` and a host that is typical for them.

    `cpu` is this machine without its GPUs. A GPU with unified memory is a whole computer, so it stands alone.
    """
    if not (devices := parse_gpus(spec)):
        return this_machine().model_copy(update={"gpus": ()})
    parts = [_find_typical(device) for device in [each for each in devices if each.is_unified][:1] or devices]
    return Machine(
        platform=f"linux-{parts[0].arch}",
        cpu=parts[0].arch,
        cores=sum(part.cores for part in parts),
        memory_bytes=sum(part.host_gib for part in parts) * GIB,
        gpus=tuple(
            Gpu(
                name=each.name,
                memory_bytes=each.memory_mib and each.memory_mib * MIB,
                compute_capability=each.capability,
            )
            for each in parts
        ),
    )


def _find_typical(device: Device) -> TypicalMachine:
    if (target := known_targets().get(device.name)) and target.typical:
        return target.typical
    gib = device.memory_bytes / GIB
    return TypicalMachine(
        name=f"{gib:.4g}GiB GPU",
        memory_mib=math.ceil(device.memory_bytes / MIB),
        host_gib=max(_LEAST_HOST_GIB, math.ceil(2 * gib)),
        cores=_CORES_PER_GPU,
    )
