"""The GPUs as NVML reports them, against nvidia-smi and against an allocation of known size."""

import ctypes
from contextlib import contextmanager

from quantship.core.driver import check_driver
from quantship.core.machine import free_gpu_bytes, gpu_ids, target_of, this_machine, track_gpu_memory
from quantship.core.triton_setup import check_triton
from quantship.core.units import GIB, MIB
from quantship.registry import ENGINES, FORMATS
from tests.gpu.runner import SkippedError, query_gpus


@contextmanager
def allocation(uuid, size_bytes):
    """Allocate through the driver's own library, which needs no toolkit. Yield a function that does it."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        status = getattr(cuda, name)(*arguments)
        assert status == 0, f"{name} returned the CUDA error {status}."

    bus = dict(query_gpus("uuid,pci.bus_id"))[uuid]
    device, context, pointer = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    call("cuInit", 0)
    call("cuDeviceGetByPCIBusId", ctypes.byref(device), bus.encode())
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    try:
        call("cuCtxSetCurrent", context)
        yield lambda: call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size_bytes))
    finally:
        call("cuDevicePrimaryCtxRelease_v2", device)


def run(options):
    machine = this_machine()
    if options.on_cpu and not machine.gpus:
        raise SkippedError("This part needs a GPU.")
    assert machine.gpus, "nvidia-smi lists a GPU, but quantship finds none. Check CUDA_VISIBLE_DEVICES."
    yield f"The target is {target_of(machine)}."
    yield from check_memory(machine.gpus[0], gpu_ids()[0])
    checks = [*check_driver(machine), *check_triton(machine)]
    checks += [check for each in (*FORMATS, *ENGINES) for check in each.check_setup(machine)]
    problems = [check.detail for check in checks if check.status == "problem"]
    assert not problems, "\n".join(problems)


def check_memory(gpu, uuid):
    listed = {row[0]: row[1:] for row in query_gpus("uuid,name,memory.total,compute_cap")}
    if uuid not in listed or gpu.memory_bytes is None:
        yield "NVML gives no memory figures for unified memory or a MIG slice."
        return
    ours = [gpu.name, str(gpu.memory_bytes // MIB), "{}.{}".format(*gpu.compute_capability)]
    assert ours == listed[uuid], f"quantship reads {ours}, and nvidia-smi {listed[uuid]}."
    with allocation(uuid, GIB) as allocate, track_gpu_memory([0]) as memory:
        before = free_gpu_bytes(0)
        allocate()
        taken = before - free_gpu_bytes(0)
    yield f"Allocating 1,024 MiB took {taken / MIB:,.0f} MiB of the free memory."
    assert abs(taken - GIB) < 64 * MIB, "The free memory is misread, or another program is using the GPU."
    assert (memory.peak_bytes or 0) >= GIB, f"The peak was tracked as {memory.peak_bytes} bytes."
