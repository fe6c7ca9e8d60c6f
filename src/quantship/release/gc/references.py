"""Lists the releases in QUANTSHIP_HOME and the cached steps that each uses, or might use if it is unreadable."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from quantship.api.manifest import LOCAL_NAME, MANIFEST_NAME, REJECTED_FOLDER, Manifest
from quantship.api.source_entry import FileEntry
from quantship.core.errors import InputError
from quantship.core.files import sha256_json
from quantship.core.step import label_of
from quantship.core.store import Store, Unfinished, hash_user_files
from quantship.manifest.local import LocalRecord, read_local, read_manifest
from quantship.pipeline.plan import Request

# Steps whose names do not tell which model or draft they belong to.
_SHARED_STEPS = ("lint/", "imatrix/own-")
_DRAFT_STEPS = ("download/", "convert/")
# A rerun may change these recipe sections, for example to get past a full disk, and is still the same release.
_NOT_IN_THE_KEY = {"publish", "resources", "targets"}


@dataclass(frozen=True)
class LocalRelease:
    """A release on this disk."""

    path: Path
    local: LocalRecord | None
    manifests: dict[str, Manifest]
    """The manifests, keyed by their folders' names."""
    is_readable: bool

    @property
    def model(self) -> str:
        return self.path.parent.name

    @property
    def identity(self) -> tuple[str, str]:
        """The model's name and repo, since models of one name from different owners share a folder."""
        return self.model, next((manifest.source.repo or "" for manifest in self.manifests.values()), "")

    @property
    def is_exact(self) -> bool:
        """Whether the cached steps that the release uses are known exactly, from its local.json."""
        return self.is_readable and self.local is not None

    @property
    def made_at(self) -> int:
        return max((self.path / folder / MANIFEST_NAME).stat().st_mtime_ns for folder in self.manifests)

    def list_foreign_files(self) -> list[str]:
        """List the files in the release's folders that quantship did not write."""
        ours = {LOCAL_NAME}
        for folder, manifest in self.manifests.items():
            ours |= {f"{folder}/{MANIFEST_NAME}", *(f"{folder}/{file.path}" for file in manifest.files)}
            rejected = (*manifest.held_back, *(file for entry in manifest.variants for file in entry.files))
            ours |= {f"{REJECTED_FOLDER}/{folder}/{file.path}" for file in rejected}
        paths = (path for path in self.path.rglob("*") if path.is_symlink() or not path.is_dir())
        names = (path.relative_to(self.path) for path in paths)
        # `hf download` leaves a .cache.
        return sorted({name.as_posix() for name in names if not {".cache", ".DS_Store"} & {*name.parts}} - ours)

    def find_edited_files(self, home: Path) -> Iterator[str]:
        """Find the files that differ from their manifest. Only those newer than the manifest are hashed."""
        for folder, manifest in self.manifests.items():
            made_at = (self.path / folder / MANIFEST_NAME).stat().st_mtime_ns
            listed = (*manifest.files, *manifest.held_back, *(file for e in manifest.variants for file in e.files))
            for file in dict.fromkeys(listed):
                for name in (f"{folder}/{file.path}", f"{REJECTED_FOLDER}/{folder}/{file.path}"):
                    if _differs_from_manifest(home, self.path / name, file, made_at):
                        yield name


def _differs_from_manifest(home: Path, path: Path, file: FileEntry, made_at: int) -> bool:
    try:
        if not path.is_file() or path.stat().st_mtime_ns < made_at:
            return False
        if path.stat().st_size != file.size_bytes:
            return True
        return hash_user_files(home, [path], f"check {path.name}") != [file.sha256]
    except (InputError, OSError):
        return True


class References:
    """The store steps that releases, finished or not, still need."""

    def __init__(self, releases: Sequence[LocalRelease], attempts: Collection[Unfinished | None]) -> None:
        inexact = [release for release in releases if not release.is_exact]
        entries = (entry for kept in inexact for manifest in kept.manifests.values() for entry in manifest.variants)
        drafts = {run.draft.name for entry in entries for run in entry.runs if run.draft}
        self._steps = {step for release in releases if release.local for step in release.local.steps}
        self._steps |= {step for attempt in attempts if attempt for step in attempt.steps}
        self._is_any_step_needed = None in attempts
        self._labels = tuple(f"{label_of(name)}-" for name in {release.model for release in inexact} | drafts)
        self._shared: tuple[str, ...] = _SHARED_STEPS if inexact else ()
        if not all(release.is_readable for release in releases):
            self._shared += _DRAFT_STEPS
        self._models = tuple(f"{label_of(release.model)}-" for release in releases)
        self.hashes = {file.sha256 for kept in releases for each in kept.manifests.values() for file in each.files}

    def needs_step(self, kind: str, name: str) -> bool:
        step = f"{kind}/{name}"
        is_shared = step.startswith(self._shared) or (bool(self._shared) and "-data-set-" in name)
        return step in self._steps or name.startswith(self._labels) or is_shared or self._is_any_step_needed

    def needs_partial(self, kind: str, name: str) -> bool:
        """Return whether an unfinished release can resume from this half-built step, such as a partial download."""
        return f"{kind}/{name}" in self._steps

    def needs_model_of(self, name: str) -> bool:
        return name.startswith(self._models)


def find_releases(home: Path) -> list[LocalRelease]:
    root = home / "releases"
    try:
        return [kept for model in _list_folders(root) for path in _list_folders(model) if (kept := _read_release(path))]
    except OSError as error:
        raise InputError(
            f"Cannot list the releases in {error.filename}, so nothing was freed: {error.strerror}.",
            "Make that folder readable, or remove it.",
        ) from error


def select_old_releases(releases: Collection[LocalRelease], count: int) -> Iterator[LocalRelease]:
    """Yield the releases that `gc --keep` may delete: all but each model's latest `count`.

    A model's latest passing release is kept too, since the regression checks need it.
    """
    readable = [release for release in releases if release.is_readable]
    for identity in sorted({release.identity for release in readable}):
        own = [release for release in readable if release.identity == identity]
        own.sort(key=lambda release: release.made_at, reverse=True)
        good = next((kept for kept in own if any(manifest.released for manifest in kept.manifests.values())), None)
        yield from (release for release in own[count:] if release is not good)


def _list_folders(parent: Path) -> list[Path]:
    """List the subfolders. Broken symlinks are included, since their disk may only be unmounted."""
    if not os.path.lexists(parent):
        return []
    paths = (path for path in parent.iterdir() if not path.name.startswith("."))
    return sorted(path for path in paths if path.is_dir() or (path.is_symlink() and not path.exists()))


def _read_release(path: Path) -> LocalRelease | None:
    try:
        folders = [folder for folder in _list_folders(path) if folder.name != REJECTED_FOLDER]
        if not folders and not (path / REJECTED_FOLDER).exists():
            return None
    except OSError:
        folders = []
    manifests = {}
    for folder in folders:
        with suppress(InputError, OSError):
            manifests[folder.name] = read_manifest(folder / MANIFEST_NAME)
    return LocalRelease(path, read_local(path), manifests, is_readable=len(manifests) == len(folders) > 0)


def release_key(request: Request) -> str:
    recipe = request.recipe.model_dump(mode="json", exclude=_NOT_IN_THE_KEY, exclude_defaults=True)
    return sha256_json([request.source.origin, request.source.name, sorted(request.variants.names), recipe])[:16]


def store_for_release(home: Path, request: Request) -> Store:
    store = Store(home)
    store.begin_release(Unfinished(source=request.source.origin, key=release_key(request)))
    return store
