"""Reads from the Hugging Face Hub, or from an earlier download while the Hub cannot be reached."""

import errno
import hashlib
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Literal
from urllib.parse import unquote

import httpx2
from fsspec.spec import AbstractBufferedFile
from huggingface_hub import HfApi, RepoFile, constants, get_session, hf_hub_url
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff
from pydantic import ValidationError
from tqdm import tqdm

from quantship.core.errors import (
    InputError,
    QuantshipError,
    ServiceError,
    UnknownRepoError,
    UnreachableError,
    did_you_mean,
)
from quantship.core.files import clone_or_copy, link_or_copy, sha256_file, sha256_json, write_atomically
from quantship.core.hub_errors import error_for_status, translate_xet_errors
from quantship.core.models import Frozen
from quantship.core.progress import Activity

GGUF = ".gguf"
_NAME = r"(?P<repo>\w[\w.-]*(?:/[\w.-]+)?)"
_TYPED = re.compile(rf"(?:hf://)?{_NAME}(?P<folder>(?:/[^/@]+)*)/?(?:@(?P<revision>.+))?")
_SITE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/(?P<path>[^?#]*)(?:[?#].*)?", re.IGNORECASE)
_PAGE = re.compile(
    rf"{_NAME}/(?P<page>tree|blob|resolve|raw|commits?)/(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)(?P<folder>.*)"
)
_MAX_SKIPPED_BYTES = 1 << 24
RepoType = Literal["model", "dataset"]
LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_TIMEOUT_SECONDS = 120
_READ_AHEAD_BYTES = 1 << 17  # enough for most safetensors headers
_RETRY = "Run again later; finished files are kept."
_SHA256_LENGTH = 64


@dataclass(frozen=True)
class Address:
    repo: str
    revision: str | None = None
    folder: str = ""
    """A folder in the repo, or the path of a GGUF."""

    def __str__(self) -> str:
        return "/".join(filter(None, (self.repo, self.folder))) + (f"@{self.revision}" if self.revision else "")


def parse_address(text: str) -> Address | None:
    """Parse `owner/name[/folder][@revision]`, or the URL of one of a repo's pages."""
    text = text.strip()
    site = _SITE.fullmatch(text)
    if site and (page := _PAGE.fullmatch(site["path"])):
        is_whole = page["page"] == "tree" or page["folder"].endswith(GGUF)
        folder = page["folder"] if is_whole else page["folder"].rpartition("/")[0]
        return Address(page["repo"], unquote(page["revision"]), unquote(folder).strip("/"))
    match = _TYPED.fullmatch(site["path"] if site else text)
    return Address(match["repo"], match["revision"], match["folder"].strip("/")) if match else None


class NoRangesError(Exception):
    """The server ignores range requests, and the wanted bytes are too far into the file to download from the start."""


class _RemoteFile(AbstractBufferedFile):  # type: ignore[misc]
    """A file on the Hub, read by range requests.

    HfFileSystem builds on the same class, but does not notice a mirror that ignores the Range header: it would download
    a whole shard into memory, and return the wrong bytes.
    """

    def __init__(self, url: str, size_bytes: int) -> None:
        super().__init__(None, url, block_size=_READ_AHEAD_BYTES, size=size_bytes)

    def _fetch_range(self, start: int, end: int) -> bytes:
        headers, data = build_hf_headers(headers={"Range": f"bytes={start}-{end - 1}"}), bytearray()
        with http_stream_backoff("GET", self.path, headers=headers, timeout=60, max_retries=2) as response:
            if response.is_error:
                response.read()
                hf_raise_for_status(response)
            skipped = 0 if response.status_code == 206 else start
            if skipped > _MAX_SKIPPED_BYTES:
                raise NoRangesError
            for block in response.iter_bytes():
                data += block
                if len(data) >= skipped + end - start:
                    return bytes(data[skipped : skipped + end - start])
        raise ServiceError(f"The Hub sent only part of {self.path.rpartition('/')[2]}.", "Run again later.")


@dataclass(frozen=True)
class HubFile:
    size_bytes: int
    checksum: str
    """The SHA-256 of an LFS file, or the git blob ID of any other."""
    is_large: bool


@dataclass(frozen=True)
class HubRepo:
    """A repo, pinned to a commit."""

    id: str
    type: RepoType
    commit: str
    files: dict[str, HubFile]
    folder: str = ""
    """The repo's subfolder that the names in `files` are relative to."""
    copy: Path | None = None
    """A local copy of the files, used if the Hub cannot be reached."""
    revision: str | None = field(default=None, compare=False)
    """The branch, tag or commit that was requested."""
    whole: "HubRepo | None" = field(default=None, compare=False, repr=False)
    """The repo's root, if this object is one of its folders."""
    inherited: dict[str, str] = field(default_factory=dict)
    """For each of `files` that comes from a parent folder, its path from the repo's root."""
    headers: dict[str, bytes] = field(default_factory=dict, init=False, compare=False, repr=False)
    """The safetensors headers that have been read, by file name. A commit's files never change."""

    def within(self, folder: str) -> "HubRepo":
        """Return a view of the repo that has only the files under `folder`."""
        start = f"{folder}/" if folder else ""
        files = {name.removeprefix(start): file for name, file in self.files.items() if name.startswith(start)}
        if folder and not files:
            known = {name.rpartition("/")[0] for name in self.files if "/" in name}
            hint = did_you_mean(folder, known)
            raise InputError(f"{self.id} has no folder {folder}.", f"{hint}Write it as owner/name/folder@revision.")
        return replace(self, files=files, folder=folder, whole=self if folder else None)

    def parents(self) -> list["HubRepo"]:
        parts = self.folder.split("/")
        folders = ("/".join(parts[:count]) for count in reversed(range(len(parts))))
        return [self.whole.within(folder) for folder in folders] if self.whole else []

    def including(self, name: str, parent: "HubRepo", parent_name: str) -> "HubRepo":
        """Return a copy that also has the file `parent_name` of the folder `parent`, under the name `name`."""
        files = self.files | {name: parent.files[parent_name]}
        return replace(self, files=files, inherited=self.inherited | {name: parent._path_in_repo(parent_name)})

    def _path_in_repo(self, name: str) -> str:
        return self.inherited.get(name) or posixpath.join(self.folder, name)

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        if self.copy:
            with (self.copy / name).open("rb") as file:
                yield file
            return
        url = hf_hub_url(self.id, self._path_in_repo(name), repo_type=self.type, revision=self.commit)
        with translate_hub_errors(self.id, self.type):
            yield _RemoteFile(url, self.files[name].size_bytes)

    def fetch(self, name: str, folder: Path, activity: Activity | None = None, earlier: Sequence[Path] = ()) -> str:
        """Download a file to `folder`, verify it, and return its SHA-256. Reuse a copy from `earlier` if it matches."""
        done = activity.done if activity else 0
        earlier = [*earlier, self.copy] if self.copy else earlier
        sha256 = self._reuse_copy(name, folder, earlier) or self._download(name, folder, activity)
        if activity:
            activity.done = done + self.files[name].size_bytes
        return sha256

    def _reuse_copy(self, name: str, folder: Path, earlier: Sequence[Path]) -> str | None:
        for candidate in (folder, *earlier):
            if sha256 := _verified_sha256(candidate / name, self.files[name]):
                if candidate != folder:
                    (folder / name).unlink(missing_ok=True)
                    # Never hard-link from huggingface_hub's cache: the user may edit it, which would change the store.
                    take = clone_or_copy if candidate == self.copy else link_or_copy
                    take((candidate / name).resolve(), folder / name)
                return sha256
        return None

    def _download(self, name: str, folder: Path, activity: Activity | None) -> str:
        download_folder = folder / ".cache" if self.folder else folder
        for is_retry in (False, True):
            (folder / name).unlink(missing_ok=True)
            with translate_hub_errors(self.id, self.type), translate_xet_errors(self.id):
                HfApi().hf_hub_download(
                    self.id,
                    self._path_in_repo(name),
                    repo_type=self.type,
                    revision=self.commit,
                    local_dir=download_folder,
                    force_download=is_retry,
                    tqdm_class=partial(_ProgressForwarder, activity),  # type: ignore[call-overload]
                )
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (download_folder / self._path_in_repo(name)).rename(folder / name)
            # Verify the checksum here, since huggingface_hub checks only the size.
            if sha256 := _verified_sha256(folder / name, self.files[name]):
                return sha256
        raise ServiceError(f"{name} of {self.id} arrived with the wrong checksum, twice.", _RETRY)


class _ProgressForwarder(tqdm):  # type: ignore[type-arg]
    """Forwards huggingface_hub's byte counts to our progress display, and draws nothing."""

    def __init__(self, activity: Activity | None, **options: Any) -> None:
        super().__init__(total=options.get("total"), disable=True)
        # Xet has two progress bars, for bytes received and bytes written. Count only the second.
        self.activity = None if "downloading bytes" in options.get("desc", "").lower() else activity

    def update(self, n: float | None = 1) -> None:
        if self.activity:
            self.activity.advance(n or 0)


def set_hub_timeouts() -> None:
    """Give every Hub request a timeout. Listings have none, and would hang an unattended service forever."""
    if _add_timeout not in (hooks := get_session().event_hooks["request"]):
        hooks.append(_add_timeout)


def _add_timeout(request: httpx2.Request) -> None:
    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {phase: seconds or _TIMEOUT_SECONDS for phase, seconds in limits.items()}


def open_repo(repo_id: str, revision: str | None, repo_type: RepoType = "model") -> HubRepo:
    api = HfApi()
    with translate_hub_errors(repo_id, repo_type, revision):
        try:
            commit = api.repo_info(repo_id, revision=revision, repo_type=repo_type, timeout=60).sha
        except (httpx2.ConnectError, httpx2.ConnectTimeout, hub_errors.OfflineModeIsEnabled) as error:
            # No connection at all is reported as bad input. A connection that drops later is a retryable ServiceError.
            raise UnreachableError(
                f"Cannot reach the Hub for {repo_id}: {error}",
                "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or give a local path.",
            ) from error
        assert commit is not None
        return replace(list_repo(repo_id, commit, repo_type), revision=revision or constants.DEFAULT_REVISION)


def list_repo(repo_id: str, commit: str, repo_type: RepoType = "model") -> HubRepo:
    entries = HfApi().list_repo_tree(repo_id, revision=commit, repo_type=repo_type, recursive=True)
    files = {
        entry.path: HubFile(entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id, bool(entry.lfs))
        for entry in entries
        if isinstance(entry, RepoFile) and not entry.path.startswith("/") and ".." not in entry.path.split("/")
    }
    return HubRepo(repo_id, repo_type, commit, files)


def _verified_sha256(path: Path, expected: HubFile) -> str | None:
    if not path.is_file() or path.stat().st_size != expected.size_bytes:
        return None
    sha256 = sha256_file(path)
    if expected.is_large:
        return sha256 if sha256 == expected.checksum else None
    algorithm = "sha256" if len(expected.checksum) == len(sha256) else "sha1"
    blob = hashlib.new(algorithm, f"blob {expected.size_bytes}\0".encode(), usedforsecurity=False)
    with path.open("rb") as file:
        hashlib.file_digest(file, lambda: blob)
    return sha256 if blob.hexdigest() == expected.checksum else None


@contextmanager
def translate_hub_errors(repo_id: str, repo_type: RepoType, revision: str | None = None) -> Iterator[None]:
    """Convert huggingface_hub's and network errors to QuantshipErrors."""
    try:
        yield
    except hub_errors.HFValidationError as error:
        raise InputError(f"{repo_id} is not the name of a Hub repo.", "Write it as owner/name.") from error
    except hub_errors.HfHubHTTPError as error:
        raise _translate_http_error(error, f"{repo_type} {repo_id}", revision) from error
    except RecursionError:  # raised by the code that parses the file, and not a network error
        raise
    except (httpx2.HTTPError, OSError, RuntimeError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES):
            raise
        # huggingface_hub wraps an HTTP error that has no exception class of its own in a generic error.
        if isinstance(error.__cause__, hub_errors.HfHubHTTPError):
            raise _translate_http_error(error.__cause__, f"{repo_type} {repo_id}", revision) from error
        raise ServiceError(f"The download of {repo_id} was interrupted: {error}", _RETRY) from error


def _translate_http_error(error: hub_errors.HfHubHTTPError, repo: str, revision: str | None) -> QuantshipError:
    status = error.response.status_code
    if isinstance(error, hub_errors.GatedRepoError):
        return InputError(f"The {repo} is gated.", f"Ask for access on its Hub page, then {LOG_IN}.")
    if revision and status == 404 and not isinstance(error, hub_errors.RepositoryNotFoundError):
        return InputError(f"The {repo} has no revision {revision}.", "Name one of its branches, tags or commits.")
    if status in (401, 403, 404):
        return UnknownRepoError(
            f"The Hub has no {repo} that you can read (HTTP {status}).", f"Check the name; if it is private, {LOG_IN}."
        )
    return error_for_status(status, f"the {repo}")


class _DownloadRecord(Frozen):
    version: Literal[1] = 1
    commit: str
    revision: str
    folder: str
    """The download's folder, relative to QUANTSHIP_HOME."""
    files: dict[str, HubFile]


def remember_download(home: Path, repo: HubRepo, names: Iterable[str], folder: Path) -> None:
    """Record a download, so that it can be used while the Hub is unreachable."""
    files, revision = {name: repo.files[name] for name in names}, repo.revision or repo.commit
    record = _DownloadRecord(
        commit=repo.commit, revision=revision, folder=folder.relative_to(home).as_posix(), files=files
    )
    write_atomically(
        _records_folder(home, repo.id, repo.folder) / f"{sha256_json([repo.commit, revision])[:16]}.json",
        record.model_dump_json(),
    )


def find_local_copies(home: Path, address: Address) -> Iterator[HubRepo]:
    """Yield local copies of a repo: quantship's downloads, newest first, then huggingface_hub's cache."""
    records = _records_folder(home, address.repo, address.folder).glob("*.json")
    for path in sorted(records, key=lambda path: -path.stat().st_mtime_ns):
        with suppress(ValidationError):
            record = _DownloadRecord.model_validate_json(path.read_bytes())
            wanted = address.revision or constants.DEFAULT_REVISION
            if (record.revision == wanted or record.commit.startswith(wanted)) and (home / record.folder).is_dir():
                yield HubRepo(address.repo, "model", record.commit, record.files, address.folder, home / record.folder)
    cached = Path(constants.HF_HUB_CACHE, f"models--{address.repo.replace('/', '--')}")
    if snapshot := find_snapshot(cached, address.revision):
        folder = snapshot / address.folder
        # In huggingface_hub's cache, each file is a symlink to a blob whose name is its checksum.
        blobs = {path.relative_to(folder).as_posix(): path.resolve() for path in folder.rglob("*") if path.is_symlink()}
        files = {
            name: HubFile(blob.stat().st_size, blob.name, len(blob.name) == _SHA256_LENGTH)
            for name, blob in blobs.items()
            if blob.is_file()
        }
        yield HubRepo(address.repo, "model", snapshot.name, files, address.folder, folder)


def find_snapshot(cached: Path, revision: str | None = None) -> Path | None:
    """Find a revision's snapshot in `cached`, a repo's folder in huggingface_hub's cache."""
    snapshots, reference = sorted(cached.glob("snapshots/*")), cached / "refs" / (revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision or ""
    matches = [snapshot for snapshot in snapshots if snapshot.name.startswith(commit)]
    return matches[0] if len(matches) == 1 else None


def cached_repo(folder: Path) -> str | None:
    """Return the repo's name if `folder` is in a snapshot of huggingface_hub's cache."""
    for snapshots in folder.parents:
        if snapshots.name == "snapshots" and snapshots.parent.name.startswith("models--"):
            return snapshots.parent.name.removeprefix("models--").replace("--", "/", 1)
    return None


def _records_folder(home: Path, repo: str, folder: str) -> Path:
    return home / "downloads" / sha256_json([repo.lower(), folder])[:16]
