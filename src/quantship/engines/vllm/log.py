"""Reads vLLM's log: which kernels it chose, and why it did not start."""

import re
from pathlib import Path

from quantship.core.errors import BadArtifactError, InputError, ToolError, UnsupportedError
from quantship.core.process import Job, describe_exit
from quantship.recipe.fields import public_text

# vLLM logs its kernels only at DEBUG level. Enable it for these loggers alone, or logging would slow the benchmark.
_KERNEL_LOGGERS = ("kernels", "layers.quantization", "layers.fused_moe.oracle")
LOGGING_CONFIG = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(levelname)s %(asctime)s %(name)s: %(message)s"}},
    "handlers": {"log": {"class": "logging.StreamHandler", "formatter": "plain", "stream": "ext://sys.stdout"}},
    "loggers": {
        "vllm": {"handlers": ["log"], "level": "INFO", "propagate": False},
        **{f"vllm.model_executor.{name}": {"level": "DEBUG"} for name in _KERNEL_LOGGERS},
    },
}

_KERNELS = (
    (re.compile(r"Using (?:NvFp4LinearBackend\.)?(\S+) for NVFP4 GEMM"), "{}"),
    (re.compile(r"Using '?([\w.-]+)'? (?:NvFp4|Fp8) MoE backend"), "{} (experts)"),
    (re.compile(r"Selected (\w+Kernel) for "), "{}"),
)
# vLLM prefixes every line of a worker's traceback, so these patterns are not anchored to the line start.
_BAD_FLAG = re.compile(r"(?:vllm(?: serve)?|main\.py|__main__\.py): error: (.*)")
_BAD_CONFIG = re.compile(r"\d+ validation errors? for \w+")
_ARCHITECTURE = re.compile(
    r"Model architectures? \[?'?(\w+)'?.* "
    r"(?:are not supported for now|was supported in vLLM until|is not supported in-tree)"
    r"|has model type `(\w+)` but Transformers does not recognize"
)
_NEEDS_CODE = re.compile(r"contains custom code which must be executed|requires you to execute the configuration file")
_OLD_GPU = re.compile(r"is not supported for the current GPU")
# Problems with the machine or the profile: a log pattern, the cause and the next step. The first match is used.
BAD_PARSER = r"cannot be used with the tokenizer of|[Pp]arser could not locate"
COMPILER_KILLED = r"\[code=137\]|Killed signal terminated program|died due to signal 9"
_FAILURES = (
    (
        r"Failed to infer device type|No CUDA GPUs are available|driver on your system is too old",
        "vLLM finds no GPU that it can use.",
        "Check the driver with nvidia-smi, or set vllm.use to never in the recipe.",
    ),
    (
        r"Could not find nvcc|nvcc: (?:command )?not found",
        "vLLM has to compile a kernel, and finds no nvcc.",
        "Install the CUDA toolkit and set CUDA_HOME, "
        "or set vllm.image in the recipe to vLLM's official container image.",
    ),
    (
        COMPILER_KILLED,
        "A compiler that vLLM started was killed, most likely because memory ran out.",
        "Stop other programs, or set MAX_JOBS to 1 in the recipe's serve.vllm.env.",
    ),
    (
        BAD_PARSER,
        "vLLM's tool-call or reasoning parser does not suit the model's tokenizer.",
        "Correct --tool-call-parser or --reasoning-parser in the recipe's serve.vllm.",
    ),
    (
        r"Failed to find a kernel that can implement|Error: No \w+ MoE backend supports",
        "vLLM has no kernel for a layer, with these flags on this device.",
        "In the recipe, change --linear-backend or --moe-backend in serve.vllm, or add the layer to modelopt.exclude.",
    ),
    (
        r"less than desired GPU memory utilization",
        "The GPU has less free memory than vLLM asks for.",
        "Stop other programs on the GPU, or lower --gpu-memory-utilization in the recipe's serve.vllm.args.",
    ),
    (
        r"larger than the available KV cache|No available memory for the cache blocks|Cannot auto-fit max_model_len",
        "vLLM has no memory left for the KV cache.",
        "Stop other programs on the GPU. Or in the recipe's serve.vllm.args, lower --max-model-len, "
        "or raise --gpu-memory-utilization.",
    ),
    (
        r"exceeds available Mamba cache",
        "vLLM has no memory left for the Mamba state of --max-num-seqs sequences.",
        "Lower --max-num-seqs in the recipe's serve.vllm.args.",
    ),
    (
        r"(?i)out of memory|OutOfMemoryError|not enough GPU memory|can't allocate memory",
        "vLLM ran out of memory.",
        "Use more GPUs with --tensor-parallel-size. If only the unquantized source is too large, "
        "set vllm.baseline to never in the recipe.",
    ),
)
_BAD_WEIGHTS = re.compile(
    r"Following weights were not initialized|There is no module or parameter named"
    r"|Attempted to load weight \(.*|Error while deserializing header.*"
)
_EXCEPTION = re.compile(r"(?:Value error, |\b\w+(?:Error|Exception): )(.*)")


def find_kernels(log: str) -> tuple[str, ...]:
    return tuple(sorted({form.format(name) for pattern, form in _KERNELS for name in pattern.findall(log)}))


def explain_failed_start(job: Job, status: int, version: str, folder: Path, has_draft: bool) -> Exception:
    """Build the error that explains why vLLM failed to start.

    The whole log is searched, because its last line says only that the engine did not start.
    """
    # The error message may be published, so remove the checkpoint's local path from the log.
    log = job.log.read_text(errors="replace").partition("\n")[2].replace(str(folder), folder.name)
    see_log = f"The whole output is in {job.log}"

    if match := _ARCHITECTURE.search(log):
        next_step = (
            "In the recipe, set vllm.version to a release that supports it, or use your own vllm.command or vllm.image."
        )
        return UnsupportedError(f"vLLM {version} does not know the architecture {match[1] or match[2]}.", next_step)
    if _NEEDS_CODE.search(log):
        next_step = (
            "If you trust the code, set source.allow_code in the recipe, "
            "and add --trust-remote-code to serve.vllm.args."
        )
        return UnsupportedError("vLLM has to run the checkpoint's own code.", next_step)
    if _OLD_GPU.search(log):
        next_step = "Use a newer GPU, or set vllm.use to never in the recipe to test the weights in llama.cpp instead."
        return UnsupportedError(f"This GPU is too old for this format in vLLM {version}.", next_step)
    for pattern, cause, next_step in _FAILURES:
        if line := _find_line(re.compile(pattern), log):
            return ToolError(cause, f"{next_step} {see_log}", line)
    if (line := _find_line(_BAD_WEIGHTS, log)) and not has_draft:
        return BadArtifactError("load", f"vLLM cannot load the checkpoint: {public_text(line)}")
    if match := _BAD_FLAG.search(log):
        next_step = f"Correct serve.vllm in the recipe; quantship lint finds most such faults. {see_log}"
        return InputError(f"vLLM {version} refuses the profile's flags.", next_step, match[1])
    if match := _BAD_CONFIG.search(log):
        cause = f"vLLM {version} refuses the model's config with the profile's flags."
        next_step = (
            f"In the recipe's serve.vllm, change the flag that the error names, or try another vllm.version. {see_log}"
        )
        return InputError(cause, next_step, _find_line(_EXCEPTION, log[match.end() :]))
    if first := _find_line(_EXCEPTION, log.partition("Traceback (most recent call last)")[2]):
        return ToolError(describe_exit("vLLM", status), see_log, "\n".join([first, "...", *job.last_lines(4)]))
    return job.failure(describe_exit("vLLM", status))


def _find_line(pattern: re.Pattern[str], log: str) -> str:
    """Return the first matching line, starting at the exception's name if it has one."""
    line = next((line for line in log.splitlines() if pattern.search(line) and "raise " not in line), "")
    start = _EXCEPTION.search(line)
    return (start[0] if start else line).strip()[:400]
