"""The storage shared by the coordinator and all workers: a folder, or a bucket through fsspec.

JSON documents are stored by name, and files by their SHA-256.
"""

import errno
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec
from pydantic import BaseModel, ValidationError

from quantship.api.source_entry import FileEntry
from quantship.core import progress
from quantship.core.errors import DamagedError, InputError, QuantshipError, ServiceError
from quantship.core.files import BLOCK_BYTES, home_folder, sha256_json, write_atomically
from quantship.core.process import Job, without_credentials
from quantship.core.step import Output, Step, StoredFile
from quantship.core.store import Store, hash_user_files, remember_hash
from quantship.release.folder import list_entries

Model = TypeVar("Model", bound=BaseModel)
VARIABLE = "QUANTSHIP_SHARED"
# If these are unset, s3fs uses the standard AWS configuration.
_S3_OPTIONS = {"key": f"{VARIABLE}_KEY", "secret": f"{VARIABLE}_SECRET", "endpoint_url": f"{VARIABLE}_ENDPOINT"}
_MIN_PART_BYTES, _MAX_PARTS = 32 << 20, 9000  # S3 allows 10,000 parts
_CHECK_SETTINGS = f"Check {VARIABLE}, and {', '.join(_S3_OPTIONS.values())} for a bucket."
FileList = tuple[FileEntry, ...]


def open_shared_store(coordinator_url: str | None = None) -> "SharedStore":
    """Open the store at QUANTSHIP_SHARED, else at the coordinator's URL, else in QUANTSHIP_HOME/shared."""
    url = os.environ.get(VARIABLE) or coordinator_url or str(home_folder() / "shared")
    if without_credentials(url) != url:
        raise InputError(
            f"{VARIABLE} contains a password, which Prefect would save as a flow parameter.", _CHECK_SETTINGS
        )
    if "://" not in url and not Path(url := os.path.normpath(Path(url).expanduser())).is_absolute():
        raise InputError(
            f"{VARIABLE} is the relative path {url}, but a worker runs each flow in a new folder.",
            "Give an absolute path.",
        )
    return SharedStore(url.rstrip("/"))


@dataclass(frozen=True)
class SharedStore:
    url: str

    def within(self, *parts: str) -> "SharedStore":
        return SharedStore("/".join((self.url, *parts)))

    def create(self) -> None:
        """Create the folder, and its bucket if that is missing."""
        with self._translate_errors():
            self._files.makedirs(self._path(), exist_ok=True)

    def names(self) -> list[str]:
        """List the documents and the non-empty folders. Some object stores keep listing a folder that was emptied."""
        with self._translate_errors():
            prefix, paths = f"{self._path()}/", self._files.find(self._path())
        names = {path.removeprefix(prefix).partition("/")[0] for path in paths if path.startswith(prefix)}
        return sorted(name.removesuffix(".json") for name in names if name and not name.startswith("."))

    def read(self, name: str, model: type[Model]) -> Model | None:
        try:
            with self._translate_errors(), suppress(FileNotFoundError):
                return model.model_validate_json(self._files.cat_file(self._path(f"{name}.json")))
        except ValidationError as error:
            next_step = "Run the same quantship version on every machine. If the file is damaged, delete it."
            raise InputError(f"{self.url}/{name}.json cannot be read.", next_step, str(error)[:500]) from error
        return None

    def write(self, name: str, document: BaseModel) -> None:
        with self._translate_errors():
            if "file" in self._files.protocol:
                write_atomically(Path(self._path(f"{name}.json")), document.model_dump_json())
            else:
                self._files.pipe_file(self._path(f"{name}.json"), document.model_dump_json().encode())

    def forget(self, name: str) -> None:
        self._remove(self._path(f"{name}.json"))

    def remove(self) -> None:
        self._remove(self._path())

    def send(self, path: Path, file: FileEntry, on_block: Callable[[int], None]) -> None:
        """Upload a file, unless it is already there. An interrupted upload leaves a shorter file, or none."""
        blob = self._path("files", file.sha256)
        with path.open("rb") as source, self._translate_errors():
            with suppress(FileNotFoundError):
                if self._files.size(blob) == file.size_bytes:
                    on_block(file.size_bytes)
                    return
            if "file" in self._files.protocol:
                self._files.makedirs(self._path("files"), exist_ok=True)
            part_bytes = max(_MIN_PART_BYTES, file.size_bytes // _MAX_PARTS)
            with self._files.open(blob, "wb", block_size=part_bytes) as destination:
                sha256 = _copy(source, destination, on_block)
        if sha256 != file.sha256:
            self._remove(blob)
            raise DamagedError(
                f"{file.path} changed before it could be copied to the shared store.", "Run the release again."
            )

    def fetch(self, file: FileEntry, path: Path, on_block: Callable[[int], None]) -> None:
        blob, sha256 = self._path("files", file.sha256), None
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            path.open("wb") as destination,
            self._translate_errors(),
            suppress(FileNotFoundError),
            self._files.open(blob, "rb", block_size=_MIN_PART_BYTES) as source,
        ):
            sha256 = _copy(source, destination, on_block)
        if sha256 != file.sha256:
            self._remove(blob)
            fault = "damaged" if sha256 else "missing"
            raise DamagedError(f"{file.path} is {fault} in the shared store.", "Run the release again.")

    @cached_property
    def _files(self) -> Any:
        protocol = self.url.partition("://")[0] if "://" in self.url else "file"
        options = {
            key: value for key, name in _S3_OPTIONS.items() if protocol == "s3" and (value := os.environ.get(name))
        }
        try:
            return fsspec.filesystem(protocol, use_listings_cache=False, **options)
        except (ValueError, ImportError) as error:
            raise InputError(
                f"fsspec cannot open {self.url}: {error}.", "Give a folder, or s3://BUCKET/FOLDER."
            ) from error

    def _path(self, *parts: str) -> str:
        return "/".join((self.url.rpartition("://")[2], *parts))

    def _remove(self, path: str) -> None:
        with self._translate_errors(), suppress(FileNotFoundError):
            self._files.rm(path, recursive=True)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (QuantshipError, ValidationError):
            raise
        except Exception as error:  # fsspec lets the errors of botocore and aiohttp through
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            details = f"{type(error).__name__}: {error}"[:500]
            if isinstance(error, PermissionError | NotADirectoryError) or "CredentialsError" in type(error).__name__:
                raise InputError(
                    f"Access to the shared store at {self.url} was denied.", _CHECK_SETTINGS, details
                ) from error
            raise ServiceError(
                f"A request to the shared store at {self.url} failed.", _CHECK_SETTINGS, details
            ) from error


def _copy(source: IO[bytes], destination: IO[bytes], on_block: Callable[[int], None]) -> str:
    digest = hashlib.sha256()
    while block := source.read(BLOCK_BYTES):
        digest.update(block)
        destination.write(block)
        on_block(len(block))
    return digest.hexdigest()


def send(store: Store, shared: SharedStore, title: str, files: Mapping[str, StoredFile]) -> FileList:
    entries = list_entries(files)
    if not entries:
        return entries
    with progress.activity(f"send {title}") as activity:
        activity.total = sum(file.size_bytes for file in entries)
        for file in entries:
            try:
                shared.send(path := files[file.path].path, file, activity.advance)
            except DamagedError:
                if path.is_relative_to(store.home / "store"):
                    os.utime(path)  # the step store rehashes a touched file, finds the damage and rebuilds it
                raise
    return entries


def send_user_files(store: Store, shared: SharedStore, title: str, paths: Mapping[str, Path]) -> FileList:
    hashes = hash_user_files(store.home, list(paths.values()), f"read {title}")
    pairs = zip(paths.items(), hashes, strict=True)
    return send(store, shared, title, {name: StoredFile(path, path.stat().st_size, sha) for (name, path), sha in pairs})


def receive(store: Store, shared: SharedStore, model: str, title: str, entries: FileList) -> Output:
    """Download the files as a stored step, so that they are complete, verified and fetched only once."""
    hashes = {file.path: file.sha256 for file in entries}

    def fetch(job: Job) -> dict[str, str]:
        job.activity.total, job.activity.detail = sum(file.size_bytes for file in entries), "from the shared store"
        for file in entries:
            shared.fetch(file, job.folder / file.path, job.activity.advance)
        return hashes

    output = store.run(Step("receive", model, title, {"files": sha256_json(hashes)}), fetch)
    for file in output.files.values():
        remember_hash(store.home, file.path, file.sha256)
    return output
