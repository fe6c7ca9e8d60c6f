"""Finds releases on this disk by path or id, and keeps their local.json.

That file lists a release's stored steps, and its "offloaded" files: those that were deleted here after their upload.
"""

import hashlib
import re
import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from quantship.api.artifact import Artifact
from quantship.api.manifest import LOCAL_NAME, MANIFEST_NAME, REJECTED_FOLDER, Manifest, VariantEntry
from quantship.api.source_entry import FileEntry
from quantship.core.errors import InputError
from quantship.core.files import locked, write_atomically
from quantship.core.models import Frozen
from quantship.core.pins import Pins
from quantship.core.step import StoredFile
from quantship.core.store import hash_user_files
from quantship.core.text_files import parse_json_object, read_text
from quantship.manifest.repo_kinds import kind_of, kind_of_variant
from quantship.recipe.variants import BASELINE
from quantship.registry import format_of

_ID = re.compile(r"[0-9a-f]{12}")


class Offloaded(Frozen):
    """A file that low-disk mode uploaded and deleted."""

    folder: str
    path: str
    repo: str
    commit: str | None = None
    """The release's commit on the Hub. None while the file is only staged."""


class LocalRecord(Frozen):
    """The schema of local.json."""

    version: Literal[1] = 1
    steps: tuple[str, ...] = ()
    """The store folders that the release used, as KIND/NAME."""
    offloaded: tuple[Offloaded, ...] = ()


def record_as_made_here(home: Path, manifest: bytes) -> None:
    write_atomically(_marker_path(home, manifest), b"")


def was_made_here(home: Path, manifest: bytes) -> bool:
    """Return whether a manifest with exactly these bytes was written in this QUANTSHIP_HOME."""
    return _marker_path(home, manifest).is_file()


def _marker_path(home: Path, manifest: bytes) -> Path:
    return home / "made-here" / hashlib.sha256(manifest).hexdigest()


def read_local(release: Path) -> LocalRecord | None:
    """Read a release's local.json. Return None if it is missing or unreadable."""
    try:
        return LocalRecord.model_validate_json((release / LOCAL_NAME).read_bytes())
    except (OSError, ValidationError):
        return None


def add_to_local(home: Path, release: Path, steps: Iterable[str], offloaded: Iterable[Offloaded]) -> None:
    with locked(home / "releases", "update local.json"):
        old = read_local(release) or LocalRecord()
        files = {(file.folder, file.path, file.repo): file for file in (*offloaded, *old.offloaded)}
        _write_local(release, LocalRecord(steps=tuple(sorted({*old.steps, *steps})), offloaded=tuple(files.values())))


def record_commit(home: Path, folder: Path, repo: str, commit: str, paths: Collection[str]) -> None:
    """Record in local.json which commit on the Hub holds the offloaded files."""

    def with_commit(file: Offloaded) -> Offloaded:
        is_named = (file.folder, file.repo) == (folder.name, repo) and file.path in paths
        return file.model_copy(update={"commit": commit}) if is_named else file

    if read_offloaded(folder):
        with locked(home / "releases", "update local.json"):
            old = read_local(folder.parent) or LocalRecord()
            _write_local(folder.parent, LocalRecord(steps=old.steps, offloaded=tuple(map(with_commit, old.offloaded))))


def read_offloaded(folder: Path) -> dict[str, Offloaded]:
    """Return a release folder's offloaded files by path, except those that were downloaded again."""
    local = read_local(folder.parent) or LocalRecord()
    own = (file for file in local.offloaded if file.folder == folder.name and not (folder / file.path).exists())
    return {file.path: file for file in sorted(own, key=lambda file: file.commit is not None)}


def make_offloaded_error(folder: Path, files: Collection[Offloaded]) -> InputError:
    """Build an error that says where offloaded files are, and how to get them."""
    first = min(files, key=lambda file: file.commit is not None)
    paths = sorted(file.path for file in files)
    what = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
    again = "run the release again without low-disk mode (its measurements are cached)"
    if first.commit is None:
        return InputError(
            f"Low-disk mode uploaded {what} for {first.repo} on the Hub and kept no copy, but did not publish it.",
            f"To finish publishing, run the same release again. To get the weights on this machine, {again}.",
        )
    command = ["hf", "download", first.repo, *paths, "--revision", first.commit, "--local-dir", str(folder)]
    return InputError(
        f"The weights are on the Hub: low-disk mode uploaded {what} to {first.repo} and kept no copy.",
        f"Download the files with `{shlex.join(command)}`, or {again}.",
    )


def require_on_disk(folder: Path, paths: Iterable[str]) -> None:
    offloaded = read_offloaded(folder)
    if files := [offloaded[path] for path in paths if path in offloaded]:
        raise make_offloaded_error(folder, files)


def _write_local(release: Path, record: LocalRecord) -> None:
    if record != read_local(release):
        write_atomically(release / LOCAL_NAME, f"{record.model_dump_json(indent=2)}\n")


@dataclass(frozen=True)
class ReleasedVariant:
    """One variant in a release folder."""

    folder: Path
    manifest: Manifest
    entry: VariantEntry
    manifest_bytes: bytes
    """The raw content of manifest.json, from which `manifest` was parsed."""
    _pins: list[Pins] = field(default_factory=list, compare=False)

    def verified(self, home: Path) -> Artifact:
        """Check the files' hashes, and return the artifact.

        The release is pinned against `gc --keep` for as long as this object exists.
        """
        self._pins.append(pins := Pins(home))
        pins.add_release_of(self.folder)
        require_on_disk(self.folder, (file.path for file in self.entry.files))
        model, name = self.manifest.source.name, self.entry.name
        files = self._verify_files(home, self.entry.files)
        projector = tuple(file for file in self.manifest.files if file.path == self.manifest.projector)
        shared_files = self._verify_files(home, projector)
        return format_of(name).open_released(home, model, name, self.folder, files, shared_files)

    def _verify_files(self, home: Path, entries: tuple[FileEntry, ...]) -> dict[str, StoredFile]:
        hashes = hash_user_files(home, [self.folder / entry.path for entry in entries], "check the files")
        for entry, sha256 in zip(entries, hashes, strict=True):
            if sha256 != entry.sha256:
                raise InputError(
                    f"{self.folder / entry.path} is not the file that passed the gate.",
                    "Restore the file from a copy, or run the release again.",
                )
        return {entry.path: StoredFile(self.folder / entry.path, entry.size_bytes, entry.sha256) for entry in entries}


def find_released(path: Path) -> ReleasedVariant:
    # Symlinks are not resolved, because a downloaded release consists of links into a cache.
    path = path.expanduser().absolute()
    offloaded = (folder / name for folder in path.parents[:2] for name in read_offloaded(folder))
    if not path.exists() and not any(file.is_relative_to(path) for file in offloaded):
        raise InputError(f"There is no file or folder {path}.", "Give the file or folder of a released variant.")
    # The parts of a split file are in a subfolder.
    candidates = [path] if path.is_dir() else []
    folder = next((f for f in (*candidates, *path.parents[:2]) if (f / MANIFEST_NAME).is_file()), None)
    if folder is None:
        raise InputError(
            f"{path} is not in a release folder: there is no {MANIFEST_NAME} beside it.",
            "Give a file or a folder that `quantship release` made.",
        )
    text = read_text(folder / MANIFEST_NAME)
    manifest = parse_manifest(text, str(folder / MANIFEST_NAME))
    released = [entry for entry in manifest.variants if entry.released]
    named = [entry for entry in released if any((folder / file.path).is_relative_to(path) for file in entry.files)]
    if len(named) != 1:
        paths = ", ".join(str(entry.path) for entry in released)
        cause = f"{path} holds several variants." if named else f"{path} is not a variant that passed the gate."
        if paths:
            raise InputError(cause, f"Give one of these in {folder}: {paths}.")
        raise InputError(cause, f"See the findings in {folder / MANIFEST_NAME}.")
    return ReleasedVariant(folder, manifest, named[0], text.encode())


def read_manifest(path: Path) -> Manifest:
    return parse_manifest(read_text(path), str(path))


def parse_manifest(text: str, path: str) -> Manifest:
    try:
        return Manifest.model_validate(parse_json_object(text, path))
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(
            f"{path} is not a manifest that this version of quantship can read: {where}: {error.errors()[0]['msg']}.",
            "If a later version wrote it, upgrade quantship.",
        ) from error


@dataclass(frozen=True)
class ReleaseFolder:
    path: Path
    manifest: Manifest

    @property
    def kind(self) -> str:
        return kind_of(self.manifest)

    def file(self, name: str) -> Path:
        """Return the path of a file in this release folder. A rejected variant's files are under `../rejected`."""
        if (self._rejected / name).exists() and not (self.path / name).exists():
            return self._rejected / name
        return self.path / name

    def locate_variant(self, entry: VariantEntry) -> Path:
        """Return the folder that holds a variant's files."""
        is_rejected = any(self.file(file.path) != self.path / file.path for file in entry.files)
        return self._rejected if is_rejected else self.path

    @property
    def _rejected(self) -> Path:
        return self.path.parent / REJECTED_FOLDER / self.path.name


def find_release(home: Path, name: str) -> list[ReleaseFolder]:
    """Return a release's folders, the baseline's first. The list is empty if `name` is neither a path nor an id."""
    # Symlinks are not resolved, because a downloaded release consists of links into a cache.
    path = Path(name).expanduser().absolute()
    if _ID.fullmatch(name) and not path.exists():
        path = next((home / "releases").glob(f"*/{name}"), path)
    if not name or not path.exists():
        return []
    if path.is_file():
        manifests = [path] if path.name == MANIFEST_NAME else []
    else:
        manifests = list(path.glob(MANIFEST_NAME)) or sorted(path.glob(f"*/{MANIFEST_NAME}"))
    if not manifests:
        raise InputError(
            f"{path} is not a release: it holds no {MANIFEST_NAME}.", "Give a folder that `quantship release` made."
        )
    folders = [ReleaseFolder(manifest.parent, read_manifest(manifest)) for manifest in manifests]
    folders.sort(key=lambda folder: folder.kind != kind_of_variant(BASELINE))
    if len({folder.manifest.release for folder in folders}) > 1:
        raise InputError(f"{path} holds the folders of several releases.", "Give the folder of a single release.")
    return folders


def open_release(home: Path, name: str) -> list[ReleaseFolder]:
    if folders := find_release(home, name):
        return folders
    raise InputError(
        f"There is no release {name}.", f"Give a release's folder or id. Releases are in {home / 'releases'}."
    )
