"""Fills a release folder, which is never seen half made."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from quantship.files import link_or_copy, locked, remove_tree
from quantship.manifest.model import FileEntry, Manifest
from quantship.publish.stand_in import real_files
from quantship.store.hashes import remember_hash
from quantship.store.step import StoredFile


def entries_of(files: Mapping[str, StoredFile | bytes]) -> tuple[FileEntry, ...]:
    return tuple(
        FileEntry(path=path, size_bytes=len(file), sha256=hashlib.sha256(file).hexdigest())
        if isinstance(file, bytes)
        else FileEntry(path=path, size_bytes=file.size_bytes, sha256=file.sha256)
        for path, file in sorted(files.items())
    )


def with_files(manifest: Manifest, written: Mapping[str, bytes]) -> Manifest:
    files = sorted((*manifest.files, *entries_of(written)), key=lambda file: file.path)
    return manifest.model_copy(update={"files": tuple(files)})


def fill(home: Path, model: str, name: Path, stored: Mapping[str, StoredFile], written: Mapping[str, bytes]) -> None:
    """A folder that exists is mended in place, so that what a user has put in it stays."""
    if not (stored := real_files(stored)) and not written:
        return
    releases = home / "releases" / model
    folder, staging = releases / name, releases / ".partial"
    with locked(releases, "finish its release folder"):
        remove_tree(staging)
        for path, file in stored.items():
            if not ((folder / path).exists() and (folder / path).samefile(file.path)):
                link_or_copy(file.path, staging / path)
        for path, data in written.items():
            (staging / path).parent.mkdir(parents=True, exist_ok=True)
            (staging / path).write_bytes(data)
        if folder.exists():
            for staged in list(filter(Path.is_file, staging.rglob("*"))):
                destination = folder / staged.relative_to(staging)
                destination.parent.mkdir(exist_ok=True)
                staged.replace(destination)
            remove_tree(staging)
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            staging.rename(folder)
        for path, file in stored.items():
            remember_hash(home, folder / path, file.sha256)
