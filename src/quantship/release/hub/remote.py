"""Reads a Hub repo at one commit, and retries requests to the Hub that fail temporarily."""

import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ParamSpec, TypeVar, cast

import httpx2
import tenacity
from huggingface_hub import HfApi, get_session, get_token
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import parse_ratelimit_headers

from quantship.api.manifest import MANIFEST_NAME, RECIPE_NAME, Manifest
from quantship.api.source_entry import FileEntry
from quantship.core import progress
from quantship.core.errors import InputError, QuantshipError, ServiceError
from quantship.core.hub_errors import RUN_AGAIN, error_for_status, translate_xet_errors
from quantship.manifest.local import ReleaseFolder, find_release, parse_manifest
from quantship.manifest.merge import combine
from quantship.recipe.model import PublishSettings, is_hub_name
from quantship.source.hub import LOG_IN, HubRepo, list_repo

P = ParamSpec("P")
T = TypeVar("T")
WITH_WRITE_TOKEN = f"With a token that has write access, {LOG_IN}."
SILENCE_SECONDS = 120.0
DELAYS_S = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
_LEAST_ATTEMPTS = 3
_PATIENCE_SECONDS = 60  # excludes our pauses, but includes the retries of the Hub client
_LONGEST_WAIT_SECONDS = 3600
# An error page from a gateway fails to parse as JSON.
_CONNECTION_ERRORS = (httpx2.HTTPError, ConnectionError, TimeoutError, json.JSONDecodeError)


def retrying(repo: str, attempt: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `attempt`, and retry it after temporary Hub failures.

    A failed attempt may still have taken effect, so `attempt` must read the repo's state first.
    """

    def run_attempt() -> T:
        get_session().timeout = httpx2.Timeout(SILENCE_SECONDS)  # the client has no timeout by default
        try:
            with translate_xet_errors(repo):
                return attempt(*args, **kwargs)
        except Exception as caught:
            if error := _translate_error(caught, repo):
                raise error from caught
            raise

    retry = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(ServiceError),
        stop=_should_give_up,
        wait=_choose_delay,
        before_sleep=_announce_retry,
        reraise=True,
    )
    return retry(run_attempt)


def _should_give_up(state: tenacity.RetryCallState) -> bool:
    failing_seconds = (state.seconds_since_start or 0) - state.idle_for
    is_hopeless = state.attempt_number >= _LEAST_ATTEMPTS and failing_seconds > _PATIENCE_SECONDS
    return is_hopeless or state.attempt_number > len(DELAYS_S)


def _choose_delay(state: tenacity.RetryCallState) -> float:
    delay = DELAYS_S[min(state.attempt_number, len(DELAYS_S)) - 1]
    return max(delay, _read_requested_wait(_get_error(state)))


def _announce_retry(state: tenacity.RetryCallState) -> None:
    progress.note(f"{_get_error(state).cause} Trying again in {state.upcoming_sleep:g} s.")


def _get_error(state: tenacity.RetryCallState) -> ServiceError:
    assert state.outcome
    return cast(ServiceError, state.outcome.exception())


def require_token(action: str) -> None:
    if not get_token():
        raise InputError(f"{action} needs a Hub token, and none was found.", WITH_WRITE_TOKEN)


def make_card_error(error: Exception) -> InputError:
    next_step = (
        "Correct the metadata in the recipe's publish section; publish.license overrides the source model's licence."
    )
    return InputError("The Hub refuses the model card's metadata.", next_step, str(error)[:1000])


def _list_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _find_response(error: Exception) -> httpx2.Response | None:
    return next((each.response for each in _list_causes(error) if isinstance(each, hub_errors.HfHubHTTPError)), None)


def _read_requested_wait(error: Exception) -> float:
    if (response := _find_response(error)) is None:
        return 0
    limit, after = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "")
    if limit and not limit.remaining:
        return min(limit.reset_in_seconds, _LONGEST_WAIT_SECONDS)
    return min(int(after), _LONGEST_WAIT_SECONDS) if after.isdecimal() else 0


def _translate_error(error: Exception, repo: str) -> QuantshipError | None:
    """Convert a Hub client error to a QuantshipError, or return None for any other error.

    The client's own message is dropped, because it contains signed URLs.
    """
    if isinstance(error, QuantshipError):
        return None
    if (response := _find_response(error)) is not None:
        if type(error) is ValueError and response.status_code == 400:
            return make_card_error(error)
        return error_for_status(response.status_code, repo, response.headers.get("X-Error-Message", ""))
    if isinstance(error, hub_errors.OfflineModeIsEnabled):
        return InputError("HF_HUB_OFFLINE is set.", "Unset HF_HUB_OFFLINE to reach the Hub.")
    if isinstance(error, hub_errors.FileDuplicationError):
        next_step = "Check that both repos are in the same storage region, or release without --low-disk."
        return QuantshipError(f"The Hub did not copy the staged weights to {repo}.", next_step, str(error)[:500])
    causes = list(_list_causes(error))
    if any(isinstance(cause, _CONNECTION_ERRORS) for cause in causes):
        return ServiceError(f"The connection to the Hub failed for {repo} ({type(causes[-1]).__name__}).", RUN_AGAIN)
    return None


@dataclass(frozen=True)
class Remote:
    """A snapshot of a Hub repo at one commit."""

    repo: HubRepo
    is_private: bool
    is_gated: bool = False
    _small_files: dict[str, str] = field(default_factory=dict, compare=False)

    @cached_property
    def manifest(self) -> Manifest | None:
        if MANIFEST_NAME not in self.repo.files:
            return None
        with tempfile.TemporaryDirectory() as folder:
            self.repo.fetch(MANIFEST_NAME, Path(folder))
            text = Path(folder, MANIFEST_NAME).read_text("utf-8-sig", "replace")
        try:
            return parse_manifest(text, f"{MANIFEST_NAME} in {self.repo.id}")
        except InputError:
            if RECIPE_NAME in self.repo.files:
                raise
            return None  # another program's file of the same name

    def required_manifest(self) -> Manifest:
        if self.manifest is None:
            raise InputError(
                f"{self.repo.id} has no {MANIFEST_NAME} from quantship.", "Give a repo that quantship has published to."
            )
        return self.manifest

    def sha256(self, path: str) -> str:
        """Return a file's SHA-256: from the Hub's listing for a large file, or by downloading a small one."""
        file = self.repo.files[path]
        if not file.is_large and path not in self._small_files:
            with tempfile.TemporaryDirectory() as folder:
                self._small_files[path] = self.repo.fetch(path, Path(folder))
        return file.checksum if file.is_large else self._small_files[path]

    def has(self, entry: FileEntry) -> bool:
        file = self.repo.files.get(entry.path)
        return file is not None and file.size_bytes == entry.size_bytes and self.sha256(entry.path) == entry.sha256


def read_remote(repo: str, revision: str | None = None) -> Remote:
    info = HfApi().model_info(repo, revision=revision)
    assert info.sha is not None
    return Remote(list_repo(repo, info.sha), bool(info.private), bool(info.gated))


def find_remote(repo: str) -> Remote | None:
    """Read the repo at its latest commit. Return None if it does not exist, or the token cannot see it."""
    try:
        return read_remote(repo)
    except hub_errors.GatedRepoError:
        raise
    except hub_errors.RepositoryNotFoundError:
        return None


def create_if_missing(repo: str, settings: PublishSettings) -> None:
    """Create the repo if it does not exist.

    Call this only when a file is about to be uploaded, so that a rejected release leaves no empty repo.
    """
    if find_remote(repo) is None:
        HfApi().create_repo(repo, private=not settings.public, exist_ok=True)
        HfApi().auth_check(repo, write=not settings.pull_request)  # someone else may have created it meanwhile


def has_tag(repo: str, tag: str) -> bool:
    try:
        HfApi().model_info(repo, revision=tag)
    except hub_errors.HfHubHTTPError as error:
        if error.response.status_code == 404 and not isinstance(error, hub_errors.RepositoryNotFoundError):
            return False
        raise
    return True


def locate_release(home: Path, name: str) -> list[ReleaseFolder] | Remote:
    """Resolve a path, a release id, or REPO[@REVISION]."""
    if folders := find_release(home, name):
        return folders
    repo, _, revision = name.removeprefix("https://huggingface.co/").rstrip("/").partition("@")
    if not is_hub_name(repo, parts=(2,)):
        raise InputError(f"There is no release {name}.", "Give a release's folder or id, or a Hub repo as owner/name.")

    def attempt() -> Remote:
        if revision and not has_tag(repo, revision):
            raise InputError(f"{repo} has no revision {revision}.", "Name one of the repo's branches, tags or commits.")
        return read_remote(repo, revision or None)

    return retrying(repo, attempt)


def load_release_manifest(release: list[ReleaseFolder] | Remote) -> Manifest:
    if isinstance(release, list):
        return combine([folder.manifest for folder in release])
    return retrying(release.repo.id, release.required_manifest)
