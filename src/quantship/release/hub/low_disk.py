"""Low-disk mode: commits each passing variant to a staging branch or repo on the Hub, then deletes its local weights.

The release's commit later copies the files from there, within the Hub.
"""

import shlex
import threading
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import CommitOperationCopy, HfApi
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.utils import disable_progress_bars

from quantship.api.artifact import Artifact
from quantship.api.manifest import Manifest
from quantship.api.source_entry import FileEntry
from quantship.core import progress
from quantship.core.errors import QuantshipError, UnsupportedError
from quantship.core.files import HEADERS_ONLY, sha256_json
from quantship.core.pins import delete
from quantship.core.store import Store
from quantship.manifest.repo_kinds import kind_of_variant
from quantship.pipeline.decide import decide
from quantship.pipeline.outcome import Outcome
from quantship.pipeline.plan import Plan
from quantship.recipe.model import PublishSettings
from quantship.registry import FORMATS, spec_of
from quantship.release.folder import list_entries, with_placeholders
from quantship.release.hub.access import name_repos
from quantship.release.hub.commit import make_add_operation
from quantship.release.hub.remote import Remote, create_if_missing, read_remote, retrying

_STAGING_PREFIX = "quantship-staging-"
_STEPS_WITH_WEIGHTS = ("quantize", "split", "repack", "tune", "repair")


@dataclass(frozen=True)
class Uploaded:
    """A file that was committed to the Hub, and then deleted from this disk."""

    path: str
    repo: str
    commit: str
    destination: str
    headers: Path
    """The local folder with the placeholders of the file's variant."""

    def make_copy_operation(self) -> CommitOperationCopy:
        """Return the operation that copies the file into the destination, within the Hub."""
        if self.repo == self.destination:
            return CommitOperationCopy(self.path, self.path, self.commit)
        return CommitOperationCopy(self.path, self.path, self.commit, src_repo_id=self.repo, src_repo_type="model")


@dataclass
class _Staging:
    """A private branch or repo that holds one variant's weights until the release is committed."""

    variant: str
    files: tuple[FileEntry, ...]
    destination: str
    repo: str
    branch: str | None
    """The staging branch, or None if the whole repo is for staging."""
    commit: str | None = None
    """The commit that holds all the files. While it is None, they are still on this disk."""

    def __str__(self) -> str:
        if self.branch:
            return f"the branch {self.branch} of {self.repo}"
        return f"the private repo {self.repo}"

    def put(self, file: FileEntry, path: Path) -> None:
        """Upload and commit a file, unless an earlier attempt or run already did."""
        if not self.read().has(file):
            message = f"Stage {file.path} for a release"
            HfApi().create_commit(
                self.repo, [make_add_operation(file, path)], commit_message=message, revision=self.branch
            )

    def read(self) -> Remote:
        return read_remote(self.repo, self.branch)

    def delete(self) -> None:
        if self.branch is None:
            HfApi().delete_repo(self.repo, missing_ok=True)
            return
        with suppress(RevisionNotFoundError):  # an earlier attempt has deleted it
            HfApi().delete_branch(self.repo, branch=self.branch)


class Uploads:
    """The low-disk uploads of one release. Call `close` when the release is published, or has failed."""

    def __init__(self, store: Store, plan: Plan, owner: str) -> None:
        self.store = store
        self.plan = plan
        self.owner = owner
        self.files: dict[str, dict[FileEntry, Uploaded]] = {}
        """The uploaded files, keyed by the destination repo."""
        self._done: set[str] = set()
        self._rejected: set[str] = set()
        self._stagings: list[_Staging] = []
        self._new_repos: set[str] = set()
        self._folder = store.home / HEADERS_ONLY / uuid.uuid4().hex
        self._one_at_a_time = threading.Lock()  # parallel uploads would only share the bandwidth
        store.pins.add(self._folder)

    def offload(self, outcome: Outcome) -> Outcome:
        """Upload the variant, and keep only its files' headers. After any error, the files stay on disk."""
        with self._one_at_a_time:
            try:
                if outcome.name in self._done or not self._may_offload(outcome):
                    return outcome
                artifact = self._upload(outcome)
            except Exception as error:
                delete(self._folder / outcome.name)
                progress.note(f"{outcome.name} stays on disk, and is uploaded at the end. {_describe_error(error)}")
                return outcome
            self._done.add(outcome.name)
            self._discard_steps(outcome.name)
            return replace(outcome, artifact=artifact)

    def note_verdicts(self, manifest: Manifest) -> None:
        """Record the rejected variants, so that `close` deletes any files that were staged before the rejection."""
        self._rejected = {entry.name for entry in manifest.variants if entry.status == "rejected"}

    def close(self) -> None:
        """Delete the staging branches and repos that are no longer needed. A failure here does not fail the release."""
        delete(self._folder)
        for staging in self._stagings:
            try:
                retrying(staging.repo, self._clean_up, staging)
            except Exception as error:
                progress.note(
                    f"The temporary upload of {staging.variant} is left in {staging} on the Hub. "
                    f"{_describe_error(error)}"
                )

    def _clean_up(self, staging: _Staging) -> None:
        is_proposal, is_rejected = self.plan.recipe.publish.pull_request, staging.variant in self._rejected
        is_needed = staging.commit is not None and not is_rejected
        if is_needed and not _find_commit(staging.destination, staging.files, in_pull_requests=is_proposal):
            paths = [file.path for file in staging.files]
            command = shlex.join(["hf", "download", staging.repo, *paths, "--revision", str(staging.commit)])
            progress.note(
                f"{staging.variant} was not published, and its weights are kept in {staging}. "
                f"Run the same release again to publish it, or get them with `{command}`."
            )
            return
        staging.delete()
        if is_rejected and staging.destination in self._new_repos:
            _delete_if_empty(staging.destination)

    def _may_offload(self, outcome: Outcome) -> bool:
        recipe = self.plan.recipe
        # Keep the baseline and the reference on disk: the other variants are built from or compared with them.
        if self.plan.is_needed_to_the_end(outcome.name) or not outcome.passed:
            return False
        clearance = decide(outcome, recipe, self.plan.builder).clearance
        return clearance == "public" or (clearance == "private" and not recipe.publish.public)

    def _upload(self, outcome: Outcome) -> Artifact:
        assert outcome.artifact
        kind = kind_of_variant(outcome.name)
        repo = name_repos(self.plan.recipe.publish, self.owner, self.plan.source.name, [kind])[kind]
        weights = {path: outcome.files[path] for path in outcome.artifact.read_header_sizes()}
        if not weights:
            raise UnsupportedError(f"The format of {outcome.name} does not support low-disk mode.", "")
        files = list_entries(weights)
        holder = retrying(repo, _find_commit, repo, files) or self._stage(outcome, repo, files)
        headers = self._folder / outcome.name
        artifact = with_placeholders(outcome.artifact, headers, repo)
        uploaded = {file: Uploaded(file.path, holder.repo.id, holder.repo.commit, repo, headers) for file in files}
        self.files.setdefault(repo, {}).update(uploaded)
        return artifact

    def _stage(self, outcome: Outcome, repo: str, files: tuple[FileEntry, ...]) -> Remote:
        """Upload the files to a staging branch or repo, check that they arrived, and return that commit."""
        settings = self.plan.recipe.publish
        if not settings.public and not retrying(repo, HfApi().repo_exists, repo):
            self._new_repos.add(repo)
        staging = retrying(repo, _open_staging, outcome.name, files, repo, settings)
        self._stagings.append(staging)
        with progress.activity(f"upload {outcome.name} to {staging}") as activity, disable_progress_bars():
            activity.total = sum(file.size_bytes for file in files)
            for file in files:
                activity.detail = file.path
                retrying(staging.repo, staging.put, file, outcome.files[file.path].path)
                activity.advance(file.size_bytes)
        remote = retrying(staging.repo, staging.read)
        # The Hub client silently skips a file that matches the repo's .gitignore.
        if missing := [file.path for file in files if not remote.has(file)]:
            raise QuantshipError(
                f"{staging.repo} did not store the uploaded file {missing[0]}.",
                "Check that the repo's .gitignore does not exclude the file.",
            )
        staging.commit = remote.repo.commit
        return remote

    def _discard_steps(self, variant: str) -> None:
        """Delete the weights of the variant and its related files from the store, once all of them are uploaded."""
        variants, related = self.plan.variants.names, set(spec_of(variant).related_files)
        is_done = related.intersection(variants) <= self._done
        for step in self.store.steps():
            is_intermediate = any(
                each.is_intermediate(step, variants, self._done, self.plan.recipe) for each in FORMATS
            )
            if step.kind in _STEPS_WITH_WEIGHTS and (is_intermediate or (is_done and step.variant in related)):
                try:
                    if not self.store.discard(step):
                        progress.note(f"The output of {step.title} stays on disk: another run or release uses it too.")
                except OSError as error:
                    progress.note(f"The output of {step.title} stays on disk: {error.strerror}.")


def _describe_error(error: Exception) -> str:
    return error.cause if isinstance(error, QuantshipError) else f"{type(error).__name__}: {error}"


def _open_staging(variant: str, files: tuple[FileEntry, ...], destination: str, settings: PublishSettings) -> _Staging:
    """Create the staging branch or repo. It is named after the files' hashes, so that a rerun finds it again."""
    api = HfApi()
    name = _STAGING_PREFIX + sha256_json([destination, *sorted(file.sha256 for file in files)])[:12]
    if not settings.public:
        create_if_missing(destination, settings)
    if api.repo_exists(destination):
        _require_write_access(destination)
    if settings.public:
        staging = _Staging(variant, files, destination, f"{destination.partition('/')[0]}/{name}", None)
        api.create_repo(staging.repo, private=True, exist_ok=True)
    else:
        staging = _Staging(variant, files, destination, destination, name)
        api.create_branch(destination, branch=name, exist_ok=True)
    if not staging.read().is_private:
        raise QuantshipError(
            f"{staging.repo} is public, but low-disk mode uploads unreleased weights only to private repos.",
            "Make the repo private in its settings on the Hub.",
        )
    return staging


def _require_write_access(repo: str) -> None:
    """Require write access, which copying staged files needs even when the release is only a pull request."""
    try:
        HfApi().auth_check(repo, write=True)
    except HfHubHTTPError as error:
        if error.response.status_code != 403:
            raise
        raise QuantshipError(
            f"Your token may not write to {repo}, so the weights cannot be staged there.",
            "Use a token with write access.",
        ) from error


def _find_commit(repo: str, files: Collection[FileEntry], *, in_pull_requests: bool = False) -> Remote | None:
    """Return the head of main, or of a pull request, if it holds all of these files."""
    if not HfApi().repo_exists(repo):
        return None
    proposals = HfApi().list_repo_refs(repo, include_pull_requests=True).pull_requests if in_pull_requests else None
    for revision in (None, *(ref.target_commit for ref in reversed(proposals or []))):
        remote = read_remote(repo, revision)
        if all(map(remote.has, files)):
            return remote
    return None


def _delete_if_empty(repo: str) -> None:
    """Delete a repo that was created for staging, if it has no other files, branches, tags or pull requests."""
    if not HfApi().repo_exists(repo):
        return
    refs = HfApi().list_repo_refs(repo, include_pull_requests=True)
    has_only_main = len(refs.branches) == 1 and not (refs.tags or refs.pull_requests)
    if has_only_main and read_remote(repo).repo.files.keys() <= {".gitattributes"}:
        HfApi().delete_repo(repo, missing_ok=True)
