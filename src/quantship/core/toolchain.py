"""Toolchains: Python environments with pinned packages for heavy tools, each built once in its own folder."""

import json
import os
import platform
import re
import sys
import tempfile
import venv
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

from quantship.core import progress
from quantship.core.files import CONFIGS, locked, remove_tree, sha256_json, toolchains_folder, write_atomically
from quantship.core.process import COUNTER, Command, Job, Meter

MARKER = "finished.json"
FORMAT_VERSION = 1
_PACKAGE = Path(__file__).parents[1]
# On a GPU, torch would compile a Triton kernel for every model's RoPE, which fails without Python's headers.
_PLAIN_KERNELS = {"TORCH_DISABLE_NATIVE_JIT": "1"}
PIP_DOWNLOAD = Meter(r"Progress (?P<done>\d+) of (?P<total>\d+)\n|Installing collected packages")


@dataclass(frozen=True)
class ToolchainFolder:
    name: str
    inputs: Mapping[str, object]
    """Everything that determines the toolchain's content. Different inputs give a different folder."""

    @property
    def path(self) -> Path:
        return toolchains_folder() / f"{self.name}-{sha256_json([FORMAT_VERSION, self.inputs])[:12]}"

    @property
    def is_finished(self) -> bool:
        return (self.path / MARKER).is_file()

    def ensure(self, title: str, build: Callable[[Job], None], *, resumable: bool = False) -> Path:
        """Build the toolchain unless it is finished, and return its folder.

        With `resumable`, the files of an interrupted attempt are kept; the builder must verify them.
        """
        path = self.path
        if self.is_finished:
            return path
        with locked(path, title):
            if not self.is_finished:
                reason = "the last attempt did not finish" if path.exists() else "first use"
                if not resumable:
                    remove_tree(path)
                path.mkdir(exist_ok=True)
                log = path.with_name(f"{path.name}.log")
                log.write_bytes(b"")
                with progress.activity(title, reason) as activity:
                    build(Job(path, log, activity))
                write_atomically(path / MARKER, json.dumps({"version": FORMAT_VERSION, "inputs": self.inputs}))
        return path


@dataclass(frozen=True)
class Lock:
    """A toolchain's lock file in configs/toolchains/."""

    name: str

    @property
    def path(self) -> Path:
        return CONFIGS / "toolchains" / f"{self.name}.lock"

    @property
    def requirements(self) -> list[str]:
        """The packages to install. The lock file only constrains versions, so CPU torch pulls in no CUDA libraries."""
        return _read_entries(self.path.with_suffix(".in"))

    @property
    def digest(self) -> str:
        return sha256_json([self.requirements, _read_entries(self.path)])

    def version_of(self, package: str) -> str:
        pins = (re.split(r"==| ;", entry) for entry in _read_entries(self.path))
        return next(pin[1] for pin in pins if pin[0] == package)


def _read_entries(path: Path) -> list[str]:
    return [line for line in path.read_text().splitlines() if line and not line.startswith("#")]


def interpreter() -> list[str]:
    """Identify the Python that an environment is built on: its location, version and architecture."""
    return [str(Path(sys.base_prefix).resolve()), platform.python_version(), platform.machine()]


def python_in(folder: Path) -> Path:
    return folder / "venv" / "bin" / "python"


def site_packages(folder: Path) -> Path:
    return next(folder.glob("venv/lib/*/site-packages"))


def is_portable() -> bool:
    """Return whether to build for a container image, which may run on other CPUs and GPUs than this machine's."""
    return os.environ.get("QUANTSHIP_PORTABLE") == "1" and sys.platform == "linux"


def create_venv(job: Job) -> None:
    # The venv gets no pip of its own, because Debian's Python has no ensurepip.
    venv.create(job.folder / "venv", symlinks=True)


def create_environment(job: Job, lock: Lock, requirements: list[str]) -> None:
    create_venv(job)
    pip(job, ["install", "--constraint", lock.path, *requirements])


def replace_cpu_torch(job: Job, options: Command) -> None:
    """Replace a CPU-only torch, which pip prefers if an index offers one, by the default CUDA build."""
    for installed in job.folder.glob("venv/lib/*/site-packages/torch-*+cpu.dist-info"):
        version = installed.name.removeprefix("torch-").partition("+")[0]
        pip(job, ["install", *options, f"torch==={version}"])


def pip(job: Job, arguments: Command, env: dict[str, str] | None = None, *, environment: Path | None = None) -> None:
    """Run pip on the job's own toolchain, or on the one in the folder `environment`."""
    python = python_in(environment or job.folder)
    job.activity.total = None
    job.run(
        "pip",
        [sys.executable, "-m", "pip", "--python", python, *arguments, "--progress-bar", "raw"],
        env={"PIP_NO_INPUT": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1", **(env or {})},
        meter=PIP_DOWNLOAD,
    )


class Toolchain(Protocol):
    """A toolchain that has transformers installed."""

    packages_setting: ClassVar[str]
    """The recipe key that adds Python packages to this toolchain."""

    @property
    def packages_key(self) -> str:
        """A hash of the installed packages, for use as a step input."""

    @property
    def working_threads(self) -> int: ...

    @property
    def scores_whole_chunks(self) -> bool:
        """False if the scoring tool uses the first half of each chunk only as context."""

    def run_script(self, job: Job, script: str, arguments: Command, env: Mapping[str, str] | None = None) -> None: ...


@contextmanager
def script_environment() -> Iterator[dict[str, str]]:
    """Yield environment variables that let a toolchain's Python import quantship, but not its dependencies."""
    with tempfile.TemporaryDirectory(prefix="quantship-scripts-") as folder:
        Path(folder, "quantship").symlink_to(_PACKAGE)
        yield {"PYTHONPATH": folder}


def run_script(job: Job, python: Path, script: str, arguments: Command, env: Mapping[str, str]) -> None:
    """Run a script with a toolchain's Python. `script` is a path relative to the quantship package."""
    with script_environment() as imports:
        env = imports | _PLAIN_KERNELS | dict(env)
        job.run(Path(script).name, [python, _PACKAGE / script, *arguments], env=env, meter=COUNTER)
