"""`fit`'s prediction against the buffers in llama-server's log, and against the memory that NVML saw in use."""

from quantship.core.locks import gpu_environment
from quantship.core.machine import free_gpu_bytes, track_gpu_memory
from quantship.core.units import MIB
from quantship.formats.gguf.format import GGUF
from quantship.formats.gguf.memory import read_artifact_layout
from quantship.memory.layout import Workload
from quantship.memory.split import place_layers, usable_bytes
from tests.gpu.pipeline import build_variant, open_model, write_random_model
from tests.memory.allocations import PARTS, allocated, on_the_host

# The caches are large, so that the figures are well above NVML's granularity.
LOADS = (
    Workload(32768, slots=4),
    Workload(32768, slots=4, cache_type_k="q8_0", cache_type_v="q8_0"),
    Workload(32768, flash_attention=False),
)


def compare(predicted, measured):
    ours, theirs = sum(predicted.values()), sum(measured.values())
    assert abs(ours - theirs) < 0.05 * theirs + 8 * MIB, f"fit predicts {predicted}; llama.cpp has {dict(measured)}."
    return f"{ours / MIB:,.0f} MiB predicted, {theirs / MIB:,.0f} allocated"


def measure_on_gpu(llama, quant, load):
    total, free = llama.machine.gpus[0].memory_bytes, free_gpu_bytes(0)
    placement = place_layers(read_artifact_layout(quant), load, [free])
    with track_gpu_memory([0]) as idle:
        pass
    with track_gpu_memory([0]) as busy:
        measured = allocated(llama, quant.path, load, placement.args, gpu_environment((0,)))["CUDA0"]
    figures = compare({part: getattr(placement.devices[0], part) for part in PARTS}, measured)
    if total is None:  # NVML does not report unified memory
        return figures
    used, allowed = busy.peak_bytes - idle.peak_bytes, placement.devices[0].bytes + total - usable_bytes(total)
    assert used <= allowed, f"{figures}. NVML saw {used / MIB:,.0f}, and fit keeps room for {allowed / MIB:,.0f}."
    return f"{figures}, {used / MIB:,.0f} in use with the driver's"


def run(options):
    context = open_model(options, write_random_model(options), "Q4_K_M")
    llama, quant = GGUF.toolchain(context), build_variant(context, "Q4_K_M").artifact
    for load in LOADS:
        if options.on_cpu:
            yield f"{compare(*on_the_host(llama, quant.path, load))}."
        else:
            yield f"{measure_on_gpu(llama, quant, load)}."
