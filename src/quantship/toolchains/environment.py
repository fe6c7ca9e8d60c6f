"""A Python environment from one of the locks in configs/toolchains."""

import platform
import re
import sys
import venv
from dataclasses import dataclass
from pathlib import Path

from quantship.files import sha256_json
from quantship.locations import CONFIGS
from quantship.process import Command, Job, Meter

PIP_DOWNLOAD = Meter(r"Progress (?P<done>\d+) of (?P<total>\d+)\n|Installing collected packages")


@dataclass(frozen=True)
class Lock:
    name: str

    @property
    def path(self) -> Path:
        return CONFIGS / "toolchains" / f"{self.name}.lock"

    @property
    def requirements(self) -> list[str]:
        """The direct ones. The lock only constrains, so a CPU build of torch pulls in no CUDA libraries."""
        return _entries(self.path.with_suffix(".in"))

    @property
    def digest(self) -> str:
        return sha256_json([self.requirements, _entries(self.path)])

    def version_of(self, package: str) -> str:
        pins = (re.split(r"==| ;", entry) for entry in _entries(self.path))
        return next(pin[1] for pin in pins if pin[0] == package)


def _entries(path: Path) -> list[str]:
    return [line for line in path.read_text().splitlines() if line and not line.startswith("#")]


def interpreter() -> list[str]:
    """What an environment depends on, beyond its packages."""
    return [str(Path(sys.base_prefix).resolve()), platform.python_version(), platform.machine()]


def python_in(folder: Path) -> Path:
    return folder / "venv" / "bin" / "python"


def create_environment(job: Job, lock: Lock, requirements: list[str]) -> None:
    # Without a pip of its own: Debian's Python has no ensurepip.
    venv.create(job.folder / "venv", symlinks=True)
    pip(job, ["install", "--constraint", lock.path, *requirements])


def replace_cpu_torch(job: Job, options: Command) -> None:
    """pip prefers a CPU build wherever its settings offer one."""
    for found in job.folder.glob("venv/lib/*/site-packages/torch-*+cpu.dist-info"):
        version = found.name.removeprefix("torch-").partition("+")[0]
        pip(job, ["install", *options, f"torch==={version}"])


def pip(job: Job, arguments: Command, env: dict[str, str] | None = None) -> None:
    job.activity.total = None
    job.run(
        "pip",
        [sys.executable, "-m", "pip", "--python", python_in(job.folder), *arguments, "--progress-bar", "raw"],
        env={"PIP_NO_INPUT": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1", **(env or {})},
        meter=PIP_DOWNLOAD,
    )
