"""Starts llama-server on a free loopback port, waits until it is ready, and stops it."""

import re
import socket
import subprocess
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx

from quantship.engine.client import Client
from quantship.errors import BadArtifactError
from quantship.process import LOOPBACK, Job, describe_exit
from quantship.toolchains.llama_cpp import LlamaCpp
from quantship.variant.gguf.artifact import Artifact

# Some revisions close a connection after a stream without saying so.
_NO_REUSE = httpx.Limits(max_keepalive_connections=0)
_LOAD_FAILURE = re.compile(r"error loading model.*|failed to load (?:multimodal )?model.*")
_OUT_OF_MEMORY = re.compile(r"(failed|unable) to allocate|out of memory|cannot allocate|bad_alloc", re.IGNORECASE)


@contextmanager
def serve(job: Job, llama: LlamaCpp, artifact: Artifact, context_tokens: int) -> Iterator[Client]:
    """Raises BadArtifactError where the server refuses the file, and ToolError for any other failure."""
    port, alias = _free_port(), f"quantship-{uuid.uuid4().hex[:8]}"
    command = [
        llama.tool("llama-server"),
        *("--model", artifact.path, "--alias", alias, "--host", LOOPBACK, "--port", port),
        *("--ctx-size", context_tokens, "--parallel", 1, "--jinja", "--check-tensors"),
        *(("--mmproj", artifact.projector.path) if artifact.projector else ()),
        *llama.runtime_flags,
    ]
    timeout_s = llama.settings.timeout_s
    # No prompt cache in memory. As a variable, since a fork would refuse a flag that it does not know.
    env = {"LLAMA_ARG_CACHE_RAM": "0"}
    with (
        llama.exclusive(),
        job.start("llama-server", command, env=env) as server,
        httpx.Client(
            base_url=f"http://{LOOPBACK}:{port}", timeout=timeout_s, limits=_NO_REUSE, trust_env=False
        ) as http,
    ):
        deadline = time.monotonic() + timeout_s
        while not _is_ready(http, alias):
            if (status := server.poll()) is not None:
                raise _why_it_stopped(job, artifact, status)
            if time.monotonic() > deadline:
                raise job.failure(f"llama-server was not ready after {timeout_s:g} s (llama_cpp.timeout_s).")
            time.sleep(0.1)
        try:
            yield Client(http, alias)
        except httpx.TimeoutException as error:
            raise job.failure(f"llama-server gave no answer in {timeout_s:g} s (llama_cpp.timeout_s).") from error
        except httpx.TransportError as error:
            cause = f"llama-server broke off an answer: {error}"
            with suppress(subprocess.TimeoutExpired):
                cause = describe_exit("llama-server", server.wait(5))
            raise job.failure(cause) from error


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def _is_ready(http: httpx.Client, alias: str) -> bool:
    """The alias tells our server from another that took the port first."""
    try:
        return http.get("/health", timeout=5).is_success and alias in http.get("/v1/models", timeout=5).text
    except httpx.TransportError:
        return False


def _why_it_stopped(job: Job, artifact: Artifact, status: int) -> Exception:
    output = "\n".join(job.last_lines(200))
    if _OUT_OF_MEMORY.search(output):
        return job.failure("llama-server ran out of memory. Free some, or lower llama_cpp.gpu_layers.")
    if status > 0 and (refusal := _LOAD_FAILURE.search(output)):
        # The message is published, so the folders go.
        quote = refusal[0]
        for file in filter(None, (*artifact.files, artifact.projector)):
            quote = quote.replace(f"{file.path.parent}/", "")
        return BadArtifactError("load", f"llama-server cannot load it: {quote}")
    return job.failure(describe_exit("llama-server", status))
