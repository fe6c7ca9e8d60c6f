"""The ModelOpt toolchain: torch, transformers and NVIDIA's Model Optimizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from quantship.files import sha256_json
from quantship.process import COUNTER, Command, Job
from quantship.recipe.modelopt import ModelOptSettings
from quantship.target.machine import this_machine
from quantship.toolchains.environment import Lock, create_environment, interpreter, pip, python_in, replace_cpu_torch
from quantship.toolchains.folder import ToolchainFolder

LOCK = Lock("modelopt")
_SCRIPTS = Path(__file__).parent / "scripts"
_REPORTED = ("nvidia-modelopt", "torch", "transformers")


@dataclass(frozen=True)
class ModelOpt:
    settings: ModelOptSettings
    python: Path

    @property
    def packages_key(self) -> str:
        return sha256_json([LOCK.digest, self.settings.packages])

    def run_script(self, job: Job, name: str, arguments: Command, env: Mapping[str, str] | None = None) -> None:
        """Runs one of scripts/ in this toolchain's Python."""
        env = {"PYTHONDONTWRITEBYTECODE": "1", **(env or {})}
        job.run(name, [self.python, _SCRIPTS / name, *arguments], env=env, meter=COUNTER)

    def versions(self) -> dict[str, str]:
        """As installed, since a recipe's packages go over the lock."""
        folders = [str(folder) for folder in self.python.parent.parent.glob("lib/*/site-packages")]
        return {
            name if name.startswith("nvidia") else f"ModelOpt's {name}": package.version
            for name in _REPORTED
            for package in distributions(name=name, path=folders)
        }


def ensure_modelopt(settings: ModelOptSettings, *, for_gpus: bool = False) -> ModelOpt:
    """`for_gpus` is for an image, which is built where there are none."""
    packages, for_gpus = settings.packages, for_gpus or bool(this_machine().gpus)
    folder = _folder(packages, for_gpus).ensure("install ModelOpt", lambda job: _install(job, packages, for_gpus))
    return ModelOpt(settings, python_in(folder))


def modelopt_is_built() -> bool:
    return _folder((), bool(this_machine().gpus)).is_finished


def _folder(packages: Sequence[str], for_gpus: bool) -> ToolchainFolder:
    inputs = {"lock": LOCK.digest, "python": interpreter(), "packages": packages}
    return ToolchainFolder("modelopt", {**inputs, "torch": "cuda"} if for_gpus else inputs)


def _install(job: Job, packages: Sequence[str], for_gpus: bool) -> None:
    create_environment(job, LOCK, LOCK.requirements)
    if packages:
        pip(job, ["install", *packages])
    if for_gpus:
        # A recipe's packages may have gone past the lock.
        replace_cpu_torch(job, [] if packages else ["--constraint", LOCK.path])
