"""Reads vLLM's log: which kernels it chose, and why it did not start."""

import re
from pathlib import Path

from quantship.errors import BadArtifactError, InputError, ToolError, UnsupportedError
from quantship.process import Job, describe_exit

# vLLM names its kernels at the debug level only, and all of that level would slow the benchmark.
_CHOOSERS = ("kernels", "layers.quantization", "layers.fused_moe.oracle")
LOGGING_CONFIG = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(levelname)s %(asctime)s %(name)s: %(message)s"}},
    "handlers": {"log": {"class": "logging.StreamHandler", "formatter": "plain", "stream": "ext://sys.stdout"}},
    "loggers": {
        "vllm": {"handlers": ["log"], "level": "INFO", "propagate": False},
        **{f"vllm.model_executor.{name}": {"level": "DEBUG"} for name in _CHOOSERS},
    },
}

_KERNELS = (
    (re.compile(r"Using (?:NvFp4LinearBackend\.)?(\S+) for NVFP4 GEMM"), "{}"),
    (re.compile(r"Using '?([\w.-]+)'? (?:NvFp4|Fp8) MoE backend"), "{} (experts)"),
    (re.compile(r"Selected (\w+Kernel) for "), "{}"),
)
# Every line of a worker's traceback has a prefix, so these are not anchored.
_BAD_FLAG = re.compile(r"(?:vllm(?: serve)?|main\.py|__main__\.py): error: (.*)|((?:\d+ validation errors?) for \w+)")
_ARCHITECTURE = re.compile(
    r"Model architectures? \[?'?(\w+)'?.* (?:are not supported for now|was supported in vLLM until)"
    r"|has model type `(\w+)` but Transformers does not recognize"
)
_NEEDS_CODE = re.compile(r"contains custom code which must be executed|requires you to execute the configuration file")
_NO_DEVICE = re.compile(r"Failed to infer device type|No CUDA GPUs are available|driver on your system is too old")
_OLD_GPU = re.compile(r"is not supported for the current GPU|Failed to find a kernel that can implement")
_OTHERS_HOLD_MEMORY = re.compile(r"less than desired GPU memory utilization")
_NO_ROOM_FOR_CACHE = re.compile(r"larger than the available KV cache|No available memory for the cache blocks")
_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemoryError|not enough GPU memory|can't allocate memory", re.IGNORECASE
)
_BAD_WEIGHTS = re.compile(
    r"Following weights were not initialized|There is no module or parameter named"
    r"|Attempted to load weight \(.*|Error while deserializing header.*"
)
_EXCEPTION = re.compile(r"(?:Value error, |\b\w+(?:Error|Exception): )(.*)")


def kernels_in(log: str) -> tuple[str, ...]:
    return tuple(sorted({form.format(name) for pattern, form in _KERNELS for name in pattern.findall(log)}))


def why_it_stopped(job: Job, status: int, version: str, folder: Path, has_draft: bool) -> Exception:
    """The first failure lies far above the last line, which only says that the engine did not start."""
    # Causes are published, so the folders go.
    log = job.log.read_text(errors="replace").partition("\n")[2].replace(str(folder), folder.name)
    whole = f"The whole output is in {job.log}"

    def failure(cause: str, next_step: str, pattern: re.Pattern[str]) -> ToolError:
        return ToolError(cause, f"{next_step} {whole}", _line_with(pattern, log))

    if match := _ARCHITECTURE.search(log):
        next_step = "Name a release that does as vllm.version, or your own as vllm.command or vllm.image."
        return UnsupportedError(f"vLLM {version} does not know the architecture {match[1] or match[2]}.", next_step)
    if _NEEDS_CODE.search(log):
        next_step = "If you trust it, set source.allow_code, and add --trust-remote-code to serve.vllm.args."
        return UnsupportedError("vLLM has to run the checkpoint's own code.", next_step)
    if _NO_DEVICE.search(log):
        next_step = "Check the driver with nvidia-smi, or set vllm.use to never."
        return failure("vLLM finds no GPU that it can use.", next_step, _NO_DEVICE)
    if _OLD_GPU.search(log):
        next_step = "Use a newer GPU, or set vllm.use to never to gate the weights through llama.cpp."
        return UnsupportedError(f"vLLM {version} has no kernel for this format on this device.", next_step)
    if _OTHERS_HOLD_MEMORY.search(log):
        next_step = "Stop what else is on the GPU, or lower --gpu-memory-utilization in serve.vllm.args."
        return failure("The GPU has less free memory than vLLM asks for.", next_step, _OTHERS_HOLD_MEMORY)
    if _NO_ROOM_FOR_CACHE.search(log):
        next_step = "In serve.vllm.args, lower --max-model-len, or raise --gpu-memory-utilization."
        return failure("vLLM has no memory left for the KV cache.", next_step, _NO_ROOM_FOR_CACHE)
    if _OUT_OF_MEMORY.search(log):
        next_step = "Spread the model with --tensor-parallel-size; for the source, vllm.baseline can be never."
        return failure("vLLM ran out of memory.", next_step, _OUT_OF_MEMORY)
    if (match := _BAD_WEIGHTS.search(log)) and not has_draft:
        return BadArtifactError("load", f"vLLM cannot load it: {_line_with(_BAD_WEIGHTS, log)}")
    if match := _BAD_FLAG.search(log):
        detail = match[1] or _line_with(_EXCEPTION, log[match.end() :])
        next_step = f"Correct serve.vllm in the recipe; quantship lint finds most such faults. {whole}"
        return InputError(f"vLLM {version} refuses the profile's flags.", next_step, detail)
    if first := _line_with(_EXCEPTION, log.partition("Traceback (most recent call last)")[2]):
        return ToolError(describe_exit("vLLM", status), whole, "\n".join([first, "...", *job.last_lines(4)]))
    return job.failure(describe_exit("vLLM", status))


def _line_with(pattern: re.Pattern[str], log: str) -> str:
    """From the name of the exception on, where the line has one."""
    line = next((line for line in log.splitlines() if pattern.search(line) and "raise " not in line), "")
    start = _EXCEPTION.search(line)
    return (start[0] if start else line).strip()[:400]
