"""Takes the place of an uploaded variant for the steps that read only its headers.

A stand-in has the file's name, size and header, and a hole where the weights were, which takes no disk.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from quantship.files import link_or_copy
from quantship.store.step import StoredFile
from quantship.variant.gguf.artifact import Artifact
from quantship.variant.gguf.header import read_header
from quantship.variant.modelopt.export import Export

WEIGHTS = (".gguf", ".safetensors")


@dataclass(frozen=True)
class StandIn(StoredFile):
    """`size_bytes` and `sha256` are the real file's. `path` must never be linked, loaded or uploaded."""

    repo: str


def standing_in(artifact: Artifact | Export, folder: Path, repo: str) -> Artifact | Export:
    """It needs nothing more of the store entry that `artifact` lies in."""
    if isinstance(artifact, Artifact):
        return replace(artifact, files=tuple(_moved(file, folder / file.path.name, repo) for file in artifact.files))
    files = {name: _moved(file, folder / name, repo) for name, file in artifact.files.items()}
    return replace(artifact, folder=folder, files=files)


def stand_ins(files: Mapping[str, StoredFile]) -> dict[str, StandIn]:
    return {path: file for path, file in files.items() if isinstance(file, StandIn)}


def real_files(files: Mapping[str, StoredFile]) -> dict[str, StoredFile]:
    return {path: file for path, file in files.items() if not isinstance(file, StandIn)}


def _moved(file: StoredFile, path: Path, repo: str) -> StoredFile:
    if not path.name.endswith(WEIGHTS):
        link_or_copy(file.path, path)
        return replace(file, path=path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with file.path.open("rb") as real, path.open("xb") as hollow:
        hollow.write(real.read(_header_bytes(file)))
        hollow.truncate(file.size_bytes)
    return StandIn(path, file.size_bytes, file.sha256, repo)


def _header_bytes(file: StoredFile) -> int:
    if file.path.suffix == ".gguf":
        return min((tensor.offset for tensor in read_header(file.path).tensors), default=file.size_bytes)
    with file.path.open("rb") as real:
        return 8 + int.from_bytes(real.read(8), "little")
