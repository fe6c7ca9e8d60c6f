"""Checks that llama.cpp computes on the GPU. A CUDA build that finds none runs on the CPU without failing."""

import re
import subprocess
from pathlib import Path

from quantship.core.errors import InputError, ToolError
from quantship.core.process import Job, tool_environment
from quantship.formats.gguf.toolchain_cuda import ASK_FOR_CPU

LOG_BUFFERS = {"LLAMA_ARG_LOG_VERBOSITY": "4"}
"""Makes llama-server log where it has put the weights. A fork ignores a variable that it does not know."""
_NO_GPU = re.compile(
    r"failed to initialize CUDA.*|no usable GPU found|invalid device: CUDA0|error while loading shared libraries.*"
)
_WEIGHT_BUFFER = re.compile(r"load_tensors: +(\S+) (?:model )?buffer size = +([\d.]+) MiB")
_HOST_BUFFER = re.compile(r"CPU.*|AMX|.*_Host")


def require_cuda_device(server: Path) -> None:
    """Ask a compiled llama-server for a GPU."""
    # Unlike --list-devices, this takes no memory on the GPUs, where other jobs may be timed.
    command = [str(server), "--device", "CUDA0", "--version"]
    result = subprocess.run(command, capture_output=True, errors="replace", env=tool_environment(), check=False)
    if fault := _NO_GPU.search(result.stderr + result.stdout):
        raise InputError(
            f"llama.cpp was compiled for CUDA, but cannot use the GPU: {fault[0].strip()}.",
            f"Check the driver with `nvidia-smi` and `quantship doctor`. {ASK_FOR_CPU}",
        )


def require_offload(job: Job) -> None:
    """Raise ToolError if the llama-server that was last started in `job` has no weights on a GPU."""
    log = job.log.read_text(errors="replace").rpartition("\n$ ")[2]
    buffers = [name for name, size in _WEIGHT_BUFFER.findall(log) if float(size)]
    if fault := _NO_GPU.search(log):
        cause, remedy = f"llama-server cannot use the GPU: {fault[0].strip()}.", "Run `quantship doctor`."
    elif buffers and all(map(_HOST_BUFFER.fullmatch, buffers)):
        cause, remedy = "llama-server has put no layer on the GPU.", "Free GPU memory, or check the profile's flags."
    else:
        return
    raise ToolError(
        f"{cause} Its speeds would be the CPU's.",
        f"{remedy} To test on the CPU, set llama_cpp.gpu_layers to 0 in the recipe. The whole output is in {job.log}",
    )
