"""How a manifest records a source and its files."""

import platform
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from quantship.core.files import sha256_json
from quantship.core.models import Frozen
from quantship.source.checkpoint import Checkpoint
from quantship.source.files import model_files
from quantship.source.gguf import model_of
from quantship.source.hub import GGUF, Address, cached_repo
from quantship.source.names import identify_run, without_step
from quantship.source.source import Source


def _require_relative_path(path: str) -> str:
    if path.startswith(("/", "~/")) or ".." in path.split("/"):
        raise ValueError("the path leads out of the folder")
    return path


RelativePath = Annotated[str, AfterValidator(_require_relative_path)]


class FileEntry(Frozen):
    path: RelativePath
    size_bytes: int
    sha256: str


def _require_plain_name(name: str) -> str:
    if "/" in name or name in (".", ".."):
        raise ValueError("the name is used in file names, so it cannot hold a slash or be . or ..")
    return name


FileName = Annotated[str, AfterValidator(_require_plain_name)]


class SourceEntry(Frozen):
    name: FileName
    repo: RelativePath | None
    commit: str | None
    folder: RelativePath = Field(default="", exclude_if=lambda folder: not folder)
    """The model's subfolder in the repo."""
    files: tuple[FileEntry, ...]
    cached_repo: str | None = Field(default=None, exclude_if=lambda repo: repo is None)
    """For a local folder in the Hub client's cache: the repo that it is a copy of."""
    folder_id: str | None = Field(default=None, exclude_if=lambda folder_id: folder_id is None)
    """A hash of the host and path of a local folder, or of its training run, to distinguish folders with one name."""
    mends: tuple[str, ...] = Field(default=(), exclude_if=lambda mends: not mends)
    """Describes each change to the copy that the tools read. `files` are the unchanged ones."""
    base: "SourceEntry | None" = Field(default=None, exclude_if=lambda base: base is None)
    """The model that this one was fine-tuned from. Its files are listed only if an adapter was merged into them."""
    is_adapter: bool = Field(default=False, exclude_if=lambda is_adapter: not is_adapter)
    """Whether `files` are an adapter, which was merged into `base`."""

    @classmethod
    def of(cls, source: Source, hashes: Mapping[str, str]) -> "SourceEntry":
        files = tuple(FileEntry(path=name, size_bytes=source.files[name], sha256=sha) for name, sha in hashes.items())
        place, base = source.location, cls.of(source.base, {}) if source.base else None
        entry = partial(cls, name=source.name, files=files, base=base, is_adapter=source.is_adapter)
        if not isinstance(place, Path):
            return entry(repo=place.id, commit=place.commit, folder=place.folder)
        # Different hosts may have different models at one path. A watched folder is the same from any host.
        run = source.origin if source.is_gguf else identify_run(place)
        where = [source.watched_folder] if source.watched_folder else [platform.node(), run]
        repo = cached_repo(place)
        folder_id = None if repo and place.parent.name == "snapshots" else sha256_json(where)[:16]
        return entry(repo=None, commit=None, cached_repo=repo, folder_id=folder_id)

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> "SourceEntry":
        entry = cls.of(checkpoint.as_given.source, checkpoint.as_given.sha256)
        base = cls.of_checkpoint(checkpoint.base) if checkpoint.base else entry.base
        mends = tuple(mend.description for mend in checkpoint.source.mends)
        return entry.model_copy(update={"mends": mends, "base": base})

    def with_merged_bases(self) -> list["SourceEntry"]:
        """List the sources whose files make up the model: this one, the base of an adapter, and so on."""
        return [self, *(self.base.with_merged_bases() if self.base and self.is_adapter else ())]

    def model_files(self, licence_file: str | None) -> dict[str, str]:
        """Return the hashes that identify the model. An adapter's include its base model's, in the folder base/."""
        return {
            "base/" * depth + name: sha256
            for depth, entry in enumerate(self.with_merged_bases())
            for name, sha256 in model_files({file.path: file.sha256 for file in entry.files}, licence_file).items()
        }

    @property
    def origin(self) -> str | None:
        """An id that all revisions of this source share. None where the manifest does not record the folder."""
        if not self.folder_id and (repo := self.repo or self.cached_repo):
            model = [model_of(Path(self.gguf))] if self.gguf else []  # one folder can hold the GGUFs of several models
            return sha256_json([repo.lower(), without_step(self.folder), *model])[:16]
        return self.folder_id

    @property
    def pinned(self) -> str | None:
        """The source at its commit, as a command-line argument. None for a local folder."""
        return str(Address(self.repo, self.commit, f"{self.folder}/{self.gguf}".strip("/"))) if self.repo else None

    @property
    def gguf(self) -> str:
        """The path of the first part if the source is a GGUF file, and otherwise empty."""
        paths = [file.path for file in self.files]
        return "" if "config.json" in paths else next((path for path in paths if path.endswith(GGUF)), "")
