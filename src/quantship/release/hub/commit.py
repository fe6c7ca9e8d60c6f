"""Commits a manifest and its files to a Hub repo, verifies and tags the result, and adds later test results."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from http import HTTPStatus
from pathlib import Path
from typing import Literal

from huggingface_hub import (
    CommitInfo,
    CommitOperation,
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    Discussion,
    HfApi,
    constants,
)
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.lfs import UploadInfo

from quantship.api.findings import Finding, errors_in, first_stage
from quantship.api.manifest import MANIFEST_NAME, Manifest, Publication, RunEntry, VariantEntry, list_known_issues
from quantship.api.source_entry import FileEntry
from quantship.core import progress
from quantship.core.errors import InputError, QuantshipError
from quantship.core.process import without_credentials
from quantship.manifest.merge import as_published, drop_missing_files
from quantship.recipe.model import PublishSettings
from quantship.release.card.card import render_release_files
from quantship.release.card.metadata import read_publish_settings
from quantship.release.folder import with_files
from quantship.release.hub.remote import Remote, has_tag, read_remote, retrying
from quantship.release.result import PublishResult
from quantship.release.verify import verify_remote
from quantship.source.files import is_same_model


class _CheckedUpload(UploadInfo):
    """Compares the SHA-256 of the bytes that are sent with the manifest's, without reading the file twice.

    Over LFS, the client reads `sha256`, and the Hub checks the upload against it. Xet would pass a given hash on
    unchecked, so `is_hashed` stays false: Xet then hashes the bytes that it sends, and sets `sha256` before the commit.
    """

    def __init__(self, info: UploadInfo, file: FileEntry, path: Path) -> None:
        super().__init__(info.size, info.sample, source_path=str(path))
        self._expected = bytes.fromhex(file.sha256)
        self._path = path

    @property
    def sha256(self) -> bytes:
        return self._expected

    @sha256.setter
    def sha256(self, sent: bytes) -> None:
        if sent != self._expected:
            raise InputError(
                f"{self._path} has changed since it was tested, so it was not committed.",
                "Restore the file from a copy. Or delete the release's folder, run `quantship gc`, and release again.",
                f"The SHA-256 of the uploaded bytes is {sent.hex()}; the manifest lists {self._expected.hex()}.",
            )


def make_add_operation(file: FileEntry, path: Path) -> CommitOperationAdd:
    operation = CommitOperationAdd(file.path, path)
    operation.upload_info = _CheckedUpload(operation.upload_info, file, path)
    return operation


def send_file(repo: str, settings: PublishSettings, file: FileEntry, path: Path) -> CommitOperationAdd:
    operation = make_add_operation(file, path)
    HfApi().preupload_lfs_files(repo, [operation], create_pr=settings.pull_request, free_memory=False)
    return operation


def assign_tag(remote: Remote, manifest: Manifest) -> Manifest:
    """Add the publication record to a manifest: an unused tag, and the repo's previous tag."""
    repo, base = remote.repo.id, f"release-{manifest.release}"
    tags = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
    previous = _find_previous_tag(remote)
    # Keep the other origins of this model (copies with the same weights) only while the model stays the same.
    is_same = remote.manifest and is_same_model(remote.manifest.model_files, manifest.model_files)
    origins = remote.manifest.origins if remote.manifest and is_same else set()
    publication = Publication(
        repo=repo,
        tag=next(tag for tag in tags if not has_tag(repo, tag)),
        previous_tag=previous,
        other_origins=tuple(sorted(origin for origin in origins if origin != manifest.source.origin)),
    )
    return manifest.model_copy(update={"publication": publication})


def render_documents(
    home: Path, manifest: Manifest, extra_files: Mapping[str, bytes]
) -> tuple[Manifest, list[CommitOperationAdd]]:
    """Return the manifest as it is published, and the operations that add it and the files generated from it."""
    written = {**extra_files, **render_release_files(home, manifest)}
    manifest = with_files(manifest, written)
    return manifest, [CommitOperationAdd(*file) for file in (*written.items(), (MANIFEST_NAME, manifest.as_bytes()))]


def commit(
    remote: Remote,
    additions: Iterable[CommitOperation],
    deleted: Iterable[str],
    message: str,
    *,
    propose: bool = False,
    description: str | None = None,
) -> CommitInfo:
    """Commit the additions and deletions on top of `remote`'s commit, and fail if the repo has a newer one.

    The Hub client skips additions that are already in the repo.
    """
    operations = [*(CommitOperationDelete(path, is_folder=False) for path in deleted), *additions]
    return HfApi().create_commit(
        remote.repo.id,
        operations,
        commit_message=message,
        commit_description=description,
        parent_commit=remote.repo.commit,
        create_pr=propose,
    )


def commit_manifest(
    home: Path, remote: Remote, manifest: Manifest, message: str, *, propose: bool = False
) -> CommitInfo:
    """Commit a changed manifest and its card, without new weights.

    A hand-edited card must not block a withdrawal or a warning, so it is copied to edited/ and then replaced.
    """
    manifest, written = render_documents(home, assign_tag(remote, manifest), {})
    kept = keep_edited_files(remote, [each.path_in_repo for each in written])
    return commit(remote, [*kept, *written], list_removals(remote, manifest), message, propose=propose)


def keep_edited_files(remote: Remote, replaced: Iterable[str]) -> list[CommitOperationCopy]:
    """Return operations that back up to edited/ each file in `replaced` that someone added or edited by hand."""
    before = {file.path: file for file in remote.required_manifest().files}
    copies: list[CommitOperationCopy] = []
    for path in sorted(remote.repo.files.keys() & set(replaced) - {MANIFEST_NAME}):
        if not (path in before and remote.has(before[path])):
            copy = f"edited/{remote.repo.commit[:7]}/{path}"
            copies.append(CommitOperationCopy(path, copy, src_revision=remote.repo.commit))
            progress.note(f"Someone edited {path} in {remote.repo.id}. Their version is kept as {copy}.")
    return copies


def find_pull_request(repo: str, title: str) -> Discussion | None:
    requests = HfApi().get_repo_discussions(repo, discussion_type="pull_request", discussion_status="open")
    return next((request for request in requests if request.title == title), None)


def list_removals(remote: Remote, manifest: Manifest) -> list[str]:
    """List the paths to delete. A file that someone has edited stays, unless its variant is being withdrawn."""
    listed, before = {file.path for file in manifest.files}, remote.manifest
    if before is None:
        return []
    withdrawn = {entry.name for entry in manifest.variants if entry.withdrawn}
    gone = {file.path for file in before.files if file.path not in listed and remote.has(file)}
    gone |= {file.path for entry in before.released if entry.name in withdrawn for file in entry.files}
    return sorted(gone & remote.repo.files.keys() - listed)


def find_damage(remote: Remote) -> list[Finding]:
    """List the manifest's missing and changed files. Files that others have added are ignored."""
    assert remote.manifest
    return [error for error in errors_in(verify_remote(remote, remote.manifest)) if error.check != "unlisted"]


def verify_and_tag(remote: Remote, before: Remote | None, pull_request: str | None = None) -> PublishResult:
    """Verify the files on the Hub, and then tag the commit. `before` is None if this run has committed nothing."""
    repo, manifest = remote.repo, remote.manifest
    errors = [error.message for error in find_damage(remote)] if manifest else [f"{MANIFEST_NAME} is missing."]
    if errors or manifest is None:
        raise QuantshipError(
            f"{repo.id} at {repo.commit} does not match its manifest, and was not tagged.",
            "Check the repo's .gitignore, and run the same command again to repair the repo.",
            "\n".join(errors),
        )
    status: Literal["committed", "unchanged"] = "unchanged"
    if before:
        status = "committed"
        for finding in errors_in(verify_remote(remote, manifest)):
            progress.note(f"In {repo.id}: {finding.message}")
    tag = _ensure_tag(remote, manifest.publication.tag) if manifest.publication and not pull_request else None
    names = tuple(entry.name for entry in manifest.released)
    earlier = before.manifest.released if before and before.manifest else []
    return PublishResult(
        repo=repo.id,
        status="proposed" if pull_request else status,
        url=pull_request or f"{without_credentials(constants.ENDPOINT)}/{repo.id}",
        commit=repo.commit,
        tag=tag,
        variants=names,
        removed=tuple(entry.name for entry in earlier if entry.name not in names),
        manifest=manifest,
    )


def _find_previous_tag(remote: Remote) -> str | None:
    """Return the tag of the repo's current release. Create it if it is missing, as after a merged pull request."""
    if not (publication := remote.manifest.publication if remote.manifest else None):
        return None
    is_sound = has_tag(remote.repo.id, publication.tag) or not find_damage(remote)
    return (_ensure_tag(remote, publication.tag) if is_sound else None) or publication.previous_tag


def _ensure_tag(remote: Remote, tag: str) -> str | None:
    try:
        if not has_tag(remote.repo.id, tag):
            HfApi().create_tag(remote.repo.id, tag=tag, revision=remote.repo.commit, exist_ok=True)
    except HfHubHTTPError as error:
        if error.response.status_code != HTTPStatus.FORBIDDEN:
            raise
        # The author of a pull request may lack write access.
        progress.note(f"{remote.repo.id} was not tagged {tag}: your token is not allowed to create tags there.")
        return None
    return tag


@dataclass(frozen=True)
class LaterVerdict:
    """The result of rerunning the gate on a published variant."""

    files: tuple[FileEntry, ...]
    """The files that were gated."""
    target: str
    errors: Sequence[Finding]
    """The failed checks. An empty list clears an earlier failure on that target."""
    engine_versions: Mapping[str, str]
    failed_run: RunEntry | None = None
    """The failed run, if known, which gives the engine and the profile."""


def record_verdicts(home: Path, repo: str, verdicts: Sequence[LaterVerdict]) -> PublishResult | None:
    """Add re-gate verdicts to the repo's manifest and card.

    Return None if the repo lacks the gated files, or already shows the verdicts.
    """

    def attempt() -> PublishResult | None:
        remote = read_remote(repo)
        if not (published := remote.manifest):
            return None
        variants = tuple(reduce(_with_verdict, verdicts, entry) for entry in published.variants)
        names = [new.name for new, old in zip(variants, published.variants, strict=True) if new != old]
        if not names:
            return None
        message = f"Record a later result of the gate for {', '.join(names)}"
        propose = read_publish_settings(published).pull_request
        if propose and (request := find_pull_request(repo, message)):
            return PublishResult(repo=repo, status="proposed", url=request.url)
        changed = drop_missing_files(published.model_copy(update={"variants": variants}), remote.has)
        made = commit_manifest(home, remote, as_published(changed), message, propose=propose)
        return verify_and_tag(read_remote(repo, made.oid), remote, made.pr_url)

    return retrying(repo, attempt)


def _with_verdict(entry: VariantEntry, verdict: LaterVerdict) -> VariantEntry:
    if not entry.released or entry.files != verdict.files:
        return entry
    outdated = [run for run in entry.runs if run.is_regate and run.target == verdict.target]
    runs = [run for run in entry.runs if run not in outdated]
    issues = [issue for issue in entry.known_issues if issue not in set(list_known_issues(outdated))]
    errors = tuple(error for error in verdict.errors if error.check not in {waiver.check for waiver in entry.waivers})
    template = verdict.failed_run or min(runs, key=lambda run: run.target != verdict.target, default=None)
    if errors and template:
        failed = RunEntry(
            engine=template.engine,
            engine_version=verdict.engine_versions.get(template.engine, template.engine_version),
            target=verdict.target,
            profile=template.profile,
            verdict="fail",
            status="rejected",
            blame=first_stage(errors),
            findings=errors,
            release=entry.release,
            is_regate=True,
        )
        runs.append(failed)
        issues += list_known_issues([failed])
    return entry.model_copy(update={"runs": tuple(runs), "known_issues": tuple(issues)})
