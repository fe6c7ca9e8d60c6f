"""Writes a release folder through a staging folder, so that it is never seen half written."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from quantship.api.artifact import Artifact
from quantship.api.manifest import MANIFEST_NAME, Manifest
from quantship.api.source_entry import FileEntry
from quantship.core import progress
from quantship.core.errors import QuantshipError
from quantship.core.files import clone_or_copy, link_or_copy, locked, remove_tree, sha256_file
from quantship.core.step import StoredFile
from quantship.core.store import hash_user_files, remember_hash
from quantship.manifest.local import record_as_made_here

_EDITED = "edited"


def list_entries(files: Mapping[str, StoredFile | bytes]) -> tuple[FileEntry, ...]:
    entries = []
    for path, file in sorted(files.items()):
        if isinstance(file, bytes):
            entries.append(FileEntry(path=path, size_bytes=len(file), sha256=hashlib.sha256(file).hexdigest()))
        else:
            entries.append(FileEntry(path=path, size_bytes=file.size_bytes, sha256=file.sha256))
    return tuple(entries)


def with_files(manifest: Manifest, written: Mapping[str, bytes]) -> Manifest:
    files = sorted((*manifest.files, *list_entries(written)), key=lambda file: file.path)
    return manifest.model_copy(update={"files": tuple(files)})


def write_folder(
    home: Path, model: str, name: Path, stored: Mapping[str, StoredFile], written: Mapping[str, bytes]
) -> None:
    """Write a release folder. An existing folder is updated in place, so that files a user has added stay.

    Stored files are copied and never linked: users edit released files, and a read-only mode does not stop root.
    """
    stored = {path: file for path, file in stored.items() if not isinstance(file, Placeholder)}
    if not stored and not written:
        return
    if MANIFEST_NAME in written:
        record_as_made_here(home, written[MANIFEST_NAME])
    releases = home / "releases" / model
    folder, staging = releases / name, releases / ".partial"
    with locked(releases, "finish its release folder"):
        remove_tree(staging)
        if missing := {
            path: file for path, file in stored.items() if not _is_independent_copy(home, folder / path, file)
        }:
            _copy_files(missing, staging, f"copy the files of {name.name}")
        for path, data in written.items():
            (staging / path).parent.mkdir(parents=True, exist_ok=True)
            (staging / path).write_bytes(data)
        if folder.exists():
            ours = {file.sha256 for file in list_entries({**stored, **written})} | _read_listed_hashes(folder)
            for staged in list(filter(Path.is_file, staging.rglob("*"))):
                destination = folder / staged.relative_to(staging)
                _back_up_if_edited(home, destination, ours, releases / name.parts[0] / _EDITED)
                destination.parent.mkdir(exist_ok=True)
                staged.replace(destination)
            remove_tree(staging)
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            staging.rename(folder)
        for path, file in stored.items():
            remember_hash(home, folder / path, file.sha256)


def _read_listed_hashes(folder: Path) -> set[str]:
    try:
        manifest = Manifest.model_validate_json((folder / MANIFEST_NAME).read_bytes())
    except (OSError, ValidationError):
        return set()
    return {file.sha256 for file in (*manifest.files, *list_entries({MANIFEST_NAME: manifest.as_bytes()}))}


def _back_up_if_edited(home: Path, path: Path, ours: set[str], kept: Path) -> None:
    """Move a file that the user has edited to the folder `kept`, before it is replaced."""
    if path.is_symlink() or not path.is_file():
        return
    (sha256,) = hash_user_files(home, [path], f"check {path.name}")
    if sha256 not in ours:
        kept.mkdir(exist_ok=True)
        moved = path.replace(kept / f"{sha256[:8]}-{path.name}")
        progress.note(
            f"{path.name} was edited, and is replaced by the file that passed the gate. "
            f"Your version was moved to {moved}"
        )


def _is_independent_copy(home: Path, path: Path, file: StoredFile) -> bool:
    """Return whether `path` has the stored file's content, and is neither a symlink nor a hard link."""
    if path.is_symlink() or not path.is_file() or path.stat().st_nlink > 1:
        return False
    return hash_user_files(home, [path], f"check {path.name}") == [file.sha256]


def _copy_files(files: Mapping[str, StoredFile], folder: Path, title: str) -> None:
    with progress.activity(title) as activity:
        activity.total = sum(file.size_bytes for file in files.values())
        try:
            for path, file in files.items():
                clone_or_copy(file.path, folder / path)
                _verify_copy(folder / path, file, activity.advance)
        except BaseException:
            remove_tree(folder)  # the disk may be full
            raise


def _verify_copy(copy: Path, file: StoredFile, advance: Callable[[int], None]) -> None:
    """The store trusts a file whose size and mtime are unchanged, so a fault of the disk would be released."""
    if sha256_file(copy, advance) != file.sha256:
        with suppress(OSError):
            os.utime(file.path)  # makes the store hash it again
        raise QuantshipError(
            f"{file.path} is damaged: a copy of it does not have the hash of the file that was tested.",
            "Check the disk, and run the release again, which rebuilds a damaged file.",
        )


@dataclass(frozen=True)
class Placeholder(StoredFile):
    """A sparse file with only the header of weights that low-disk mode uploaded to `repo`.

    `size_bytes` and `sha256` are the real file's. `path` must never be linked, loaded or uploaded.
    """

    repo: str


def with_placeholders(artifact: Artifact, folder: Path, repo: str) -> Artifact:
    """Copy the artifact to `folder` with placeholders for its weights, so that its store entry can be deleted."""
    header_sizes, files = artifact.read_header_sizes(), dict(artifact.shared_files)
    for path, file in artifact.release_files.items():
        if path in header_sizes:
            files[path] = _write_placeholder(file, header_sizes[path], folder / path, repo)
        else:
            link_or_copy(file.path, folder / path)
            files[path] = replace(file, path=folder / path)
    return artifact.relocated(folder, files)


def select_placeholders(files: Mapping[str, StoredFile]) -> dict[str, Placeholder]:
    return {path: file for path, file in files.items() if isinstance(file, Placeholder)}


def _write_placeholder(file: StoredFile, header_bytes: int, path: Path, repo: str) -> Placeholder:
    path.parent.mkdir(parents=True, exist_ok=True)
    with file.path.open("rb") as real, path.open("xb") as sparse:
        sparse.write(real.read(header_bytes))
        sparse.truncate(file.size_bytes)
    return Placeholder(path, file.size_bytes, file.sha256, repo)
