"""Installs or locates the vLLM used to serve and lint: the pinned version, another, or a user's command or image."""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import venv
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from quantship.core.container import ContainerRuntime, Launch
from quantship.core.errors import InputError, ToolError, UnsupportedError
from quantship.core.files import remove_tree, sha256_file, sha256_json
from quantship.core.process import LOOPBACK, Job, tool_environment
from quantship.core.toolchain import (
    Lock,
    ToolchainFolder,
    create_environment,
    interpreter,
    pip,
    python_in,
    replace_cpu_torch,
)
from quantship.engines.vllm.compiler import ensure_cuda_home, find_driver_library, has_cuda_toolkit
from quantship.engines.vllm.parsers import Registered
from quantship.engines.vllm.scripts.describe_vllm import list_parsers
from quantship.recipe.fields import public_text
from quantship.recipe.model import VllmOrigin

LOCK = Lock("vllm")
_NO_STATISTICS = {"VLLM_NO_USAGE_STATS": "1", "VLLM_DO_NOT_TRACK": "1"}
_IMAGE_PYTHON = "python3"
_DESCRIBE = Path(__file__).parent / "scripts" / "describe_vllm.py"
_DESCRIPTION = re.compile(r'^\{"vllm": .*\}$', re.MULTILINE)
_VERSION_LINE = re.compile(r"^(?:vllm )?v?(\d+\.\d+\S*)\s*$", re.MULTILINE | re.IGNORECASE)
_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Vllm:
    origin: VllmOrigin
    version: str
    key: str
    """A hash that changes whenever the installation does."""
    python: Path | None = None
    """The Python that can import this vLLM. None for an image, or a command whose interpreter was not found."""
    container_runtime: str = "docker"
    described_parsers: Registered | None = field(default=None, compare=False)

    @property
    def is_cpu_build(self) -> bool:
        return self.version.endswith("cpu")

    def list_parsers(self) -> Registered | None:
        """Return the names of its tool-call and reasoning parsers. None for the locked release, which has them all."""
        if self.described_parsers is not None:
            return self.described_parsers
        # A launcher hides its installation, so go by the public release of that number, which the lint has installed.
        release = ".".join(map(str, parse_version(self.version))) if self.origin.is_own else self.version
        if _is_locked(release):
            return None
        packages = sorted(_folder(release).path.glob("venv/lib/*/site-packages/vllm"))
        return list_parsers(packages[0]) if packages else {}

    def versions(self) -> dict[str, str]:
        if self.origin.image:
            origin = f"image {self.origin.image}"
        elif self.origin.command:
            origin = f"command {' '.join(map(public_text, self.origin.command))}"
        else:
            origin = "locked release" if _is_locked(self.version) else "release"
        return {"vllm": self.version, "vllm origin": origin, "vllm installation sha256": self.key}

    def command(
        self,
        arguments: Sequence[str],
        *,
        env: Mapping[str, str],
        mounts: Sequence[Path] = (),
        port: int | None = None,
        host: str = LOOPBACK,
    ) -> AbstractContextManager[Launch]:
        """Yield the argv and environment for `vllm ARGUMENTS`. `mounts`, `port` and `host` apply only to an image."""
        env = {**env, **_NO_STATISTICS}
        if image := self.origin.image:
            runtime = ContainerRuntime(self.container_runtime)
            return runtime.container(image, "vllm", arguments, env=env, mounts=mounts, port=port, host=host)
        if self.origin.command:
            # Make a relative path absolute, since the child starts in another folder.
            program, *words = self.origin.command
            program = str(Path(program).absolute()) if os.sep in program else program
            return nullcontext(([program, *words, *arguments], env))
        assert self.python
        # vLLM calls ninja and other programs of its environment by name.
        env["PATH"] = f"{self.python.parent}{os.pathsep}{tool_environment(env).get('PATH', os.defpath)}"
        driver = None if has_cuda_toolkit(tool_environment(env)) else find_driver_library()
        if driver and (cuda_home := ensure_cuda_home(self.python, driver)):
            env["CUDA_HOME"] = str(cuda_home)
        return nullcontext(([str(self.python.with_name("vllm")), *arguments], env))

    def script(self, script: Path, file: Path) -> AbstractContextManager[Launch]:
        """Yield the argv and environment to run `script file` in this vLLM's Python. A container gets no GPU."""
        arguments = [str(script), str(file)]
        if image := self.origin.image:
            runtime, mounts = ContainerRuntime(self.container_runtime), [script.parent, file]
            return runtime.container(image, _IMAGE_PYTHON, arguments, env=_NO_STATISTICS, mounts=mounts, gpus=False)
        return nullcontext(([str(self.python), *arguments], _NO_STATISTICS))


def ensure_vllm(origin: VllmOrigin, container_runtime: str = "docker") -> Vllm:
    if origin.image:
        return _describe_image(origin, origin.image, container_runtime)
    if origin.command:
        return _describe_command(origin)
    if sys.platform != "linux":
        raise UnsupportedError(
            "vLLM is released for Linux only.",
            "Run on Linux, or set vllm.command or vllm.image in the recipe.",
        )
    version = origin.version or LOCK.version_of("vllm")
    if re.fullmatch(r"\d+\.\d+", version):
        version += ".0"
    folder = _folder(version).ensure(f"install vLLM {version}", lambda job: _install(job, version))
    packages = sorted(path.name for path in folder.glob("venv/lib/*/site-packages/*.dist-info"))
    return Vllm(origin, version, sha256_json(packages), python_in(folder))


def vllm_is_built() -> bool:
    return _folder(LOCK.version_of("vllm")).is_finished


def parse_version(version: str) -> tuple[int, ...]:
    """Parse a version's leading numbers for comparison. Empty for a word such as `nightly`."""
    match = re.match(r"v?(\d+)\.(\d+)(?:\.(\d+))?", version)
    return tuple(int(number or 0) for number in match.groups()) if match else ()


def _is_locked(version: str) -> bool:
    return version == LOCK.version_of("vllm")


def _folder(version: str) -> ToolchainFolder:
    lock = LOCK.digest if _is_locked(version) else None
    return ToolchainFolder(f"vllm-{version}", {"lock": lock, "python": interpreter()})


def _install(job: Job, version: str) -> None:
    if _is_locked(version):
        create_environment(job, LOCK, LOCK.requirements)
    else:
        _install_release(job, version)
    # vLLM cannot be imported with a CPU build of torch.
    replace_cpu_torch(job, ["--constraint", LOCK.path] if _is_locked(version) else [])


def _install_release(job: Job, version: str) -> None:
    venv.create(job.folder / "venv", symlinks=True)
    try:
        pip(job, ["install", "--only-binary", "vllm", f"vllm=={version}"])
    except ToolError as error:
        # An unreachable index reports "from versions: none", which says nothing about this version.
        offered = re.search(r"requirement vllm==\S+ \(from versions: (\d[^)]*)\)", job.log.read_text(errors="replace"))
        if not offered:
            raise
        remove_tree(job.folder)
        raise InputError(
            f"The package index has no vLLM {version} for Python {platform.python_version()} on {platform.machine()}.",
            f"Choose an available version. The latest are {', '.join(offered[1].split(', ')[-8:])}.",
        ) from error


def _describe_command(origin: VllmOrigin) -> Vllm:
    command = origin.command
    program = shutil.which(command[0])
    if not program:
        raise InputError(
            f"The command {command[0]} was not found, or cannot be run.",
            "Correct vllm.command in the recipe (for lint, --vllm-command), or leave it out to have vLLM installed.",
        )
    # Hash the command too: a wrapper script may set variables that affect the results.
    wrapper = [sha256_file(Path(program)), [Path(word).name for word in command[1:]]]
    for python in _find_interpreters(Path(program).absolute(), command[1:]):
        if match := _DESCRIPTION.search(_capture_output([str(python), str(_DESCRIBE)])):
            description = json.loads(match[0])
            parsers = description.pop("parsers")
            key = sha256_json([description, wrapper])
            return Vllm(origin, description["vllm"], key, python, described_parsers=parsers)
    output = _capture_output([*command, "--version"])
    if not (versions := _VERSION_LINE.findall(output)):
        raise InputError(
            f"`{shlex.join(command)} --version` printed no version.",
            "Give the command that runs `vllm` itself, without `serve` and its arguments.",
            "\n".join(output.splitlines()[-12:]),
        )
    return Vllm(origin, versions[-1], sha256_json([versions[-1], wrapper]))


def _describe_image(origin: VllmOrigin, image: str, container_runtime: str) -> Vllm:
    runtime = ContainerRuntime(container_runtime)
    identity = runtime.image_id(image)

    def ask(job: Job) -> None:
        with runtime.container(image, _IMAGE_PYTHON, [str(_DESCRIBE)], mounts=[_DESCRIBE], gpus=False) as (argv, env):
            match = _DESCRIPTION.search(job.run(f"{_IMAGE_PYTHON} in {image}", argv, env=env))
        if not match:
            raise job.failure(f"Could not read the vLLM version in the image {image}.")
        (job.folder / "description.json").write_text(match[0])

    folder = ToolchainFolder("vllm-image", {"image": identity, "method": 2}).ensure(f"inspect the image {image}", ask)
    description = json.loads((folder / "description.json").read_text())
    return Vllm(
        origin, description["vllm"], sha256_json(identity), None, container_runtime, description.get("parsers", {})
    )


def _find_interpreters(program: Path, arguments: Sequence[str]) -> Iterator[Path]:
    if program.name.startswith("python"):
        yield program
    # A command with arguments is a launcher such as `uv run vllm`, and the Python next to it is not vLLM's.
    if arguments:
        return
    with program.open("rb") as file:
        line = file.readline(1024).decode(errors="replace")
    words = line[2:].split() if line.startswith("#!") else []
    named = [shutil.which(word) for word in words if Path(word).name.startswith("python")]
    beside = [shutil.which(folder / "python") for folder in (program.resolve().parent, program.parent)]
    yield from map(Path, dict.fromkeys(filter(None, named + beside)))


def _capture_output(command: Sequence[str]) -> str:
    # vLLM needs a target device even to print its version, so set it to the CPU.
    env = tool_environment({"VLLM_TARGET_DEVICE": "cpu", "PYTHONSAFEPATH": "1"})
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=env,
            timeout=_TIMEOUT_SECONDS,
            check=False,
        ).stdout
    return ""
