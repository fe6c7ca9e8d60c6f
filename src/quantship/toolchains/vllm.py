"""The vLLM that serves and lints: the locked release, another release, or the user's own command or image."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from quantship.files import sha256_json
from quantship.process import LOOPBACK
from quantship.recipe.vllm import VllmOrigin
from quantship.toolchains.environment import Lock, create_environment, interpreter, python_in
from quantship.toolchains.folder import ToolchainFolder

LOCK = Lock("vllm")
_NO_STATISTICS = {"VLLM_NO_USAGE_STATS": "1", "VLLM_DO_NOT_TRACK": "1"}


@dataclass(frozen=True)
class Vllm:
    origin: VllmOrigin
    version: str
    key: str
    """Changes when the installation does."""
    python: Path | None = None
    container_runtime: str = "docker"

    def versions(self) -> dict[str, str]:
        return {"vllm": self.version}

    @contextmanager
    def command(
        self,
        arguments: Sequence[str],
        *,
        env: Mapping[str, str],
        mounts: Sequence[Path] = (),
        port: int | None = None,
        host: str = LOOPBACK,
    ) -> Iterator[tuple[list[str], dict[str, str]]]:
        assert self.python
        path = f"{self.python.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        yield (
            [*(self.origin.command or [str(self.python.with_name("vllm"))]), *arguments],
            {**_NO_STATISTICS, "PATH": path, **env},
        )


def ensure_vllm(origin: VllmOrigin, container_runtime: str = "docker") -> Vllm:
    version = LOCK.version_of("vllm")
    folder = _folder(version).ensure(
        f"install vLLM {version}", lambda job: create_environment(job, LOCK, LOCK.requirements)
    )
    return Vllm(origin, version, sha256_json([LOCK.digest]), python_in(folder))


def vllm_is_built() -> bool:
    return _folder(LOCK.version_of("vllm")).is_finished


def _folder(version: str) -> ToolchainFolder:
    lock = LOCK.digest if version == LOCK.version_of("vllm") else None
    return ToolchainFolder(f"vllm-{version}", {"lock": lock, "python": interpreter()})
