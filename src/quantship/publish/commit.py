"""One commit that takes a repo to a manifest, and the check and the tag that follow it."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi

from quantship import progress
from quantship.card.card import documents
from quantship.errors import QuantshipError
from quantship.gate.report import Finding, errors_in
from quantship.manifest.model import MANIFEST_NAME, FileEntry, Manifest, Publication
from quantship.publish.folder import with_files
from quantship.publish.remote import Remote, has_tag, url_of
from quantship.publish.shipment import Shipment
from quantship.publish.verify import verify_remote
from quantship.source.selection import matching

_STALE_IN_A_CHECKPOINT = ("model*.safetensors", "pytorch_model*.bin", "*.index.json")


def addition(file: FileEntry, path: Path) -> CommitOperationAdd:
    operation = CommitOperationAdd(file.path, path)
    operation.upload_info.sha256 = bytes.fromhex(file.sha256)  # or the client would read it all once more
    return operation


def as_successor(remote: Remote, manifest: Manifest) -> Manifest:
    """With a tag of its own, and the one before it."""
    repo, base = remote.repo.id, f"release-{manifest.release}"
    tags = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
    previous = _previous_tag(remote)
    publication = Publication(repo=repo, tag=next(tag for tag in tags if not has_tag(repo, tag)), previous_tag=previous)
    return manifest.model_copy(update={"publication": publication})


def rendered(home: Path, manifest: Manifest, further: Mapping[str, bytes]) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest as it is published, and the files that are made from it, itself among them."""
    written = {**further, **documents(home, manifest)}
    manifest = with_files(manifest, written)
    return manifest, written | {MANIFEST_NAME: manifest.as_bytes()}


def commit(
    remote: Remote, manifest: Manifest, contents: Mapping[str, Path | bytes], message: str, *, propose: bool = False
) -> CommitInfo:
    """It fails if the repo has moved on. `contents` need not have the files that are there already."""
    operations: list[CommitOperationAdd | CommitOperationDelete] = [*removals(remote, manifest)]
    listed = {file.path: file for file in manifest.files}
    for path, content in contents.items():
        there = remote.repo.files.get(path)
        if isinstance(content, bytes):
            operations.append(CommitOperationAdd(path, content))
        elif not (there and there.is_large and there.checksum == listed[path].sha256):
            operations.append(addition(listed[path], content))
    return HfApi().create_commit(
        remote.repo.id, operations, commit_message=message, parent_commit=remote.repo.commit, create_pr=propose
    )


def removals(remote: Remote, manifest: Manifest) -> list[CommitOperationDelete]:
    earlier = {file.path for file in remote.manifest.files} if remote.manifest else set()
    gone = (earlier | set(_other_forms(remote, manifest))) - {file.path for file in manifest.files}
    return [CommitOperationDelete(path, is_folder=False) for path in sorted(gone & remote.repo.files.keys())]


def damage(remote: Remote) -> list[Finding]:
    """Files that others have added are no fault of a release."""
    assert remote.manifest
    return [error for error in errors_in(verify_remote(remote, remote.manifest)) if error.check != "unlisted"]


def finish(remote: Remote, *, is_changed: bool, pull_request: str | None = None) -> Shipment:
    """Checks what the Hub holds, and only then tags it."""
    repo, manifest = remote.repo, remote.manifest
    errors = [error.message for error in damage(remote)] if manifest else [f"{MANIFEST_NAME} is missing."]
    if errors or manifest is None:
        raise QuantshipError(
            f"{repo.id} at {repo.commit} does not match its manifest, and was not tagged.",
            "Check the repo's .gitignore, and run the same command again to mend it.",
            "\n".join(errors),
        )
    for finding in (finding for finding in errors_in(verify_remote(remote, manifest)) if is_changed):
        progress.note(f"In {repo.id}: {finding.message}")
    tag = manifest.publication.tag if manifest.publication and not pull_request else None
    if tag and not has_tag(repo.id, tag):
        HfApi().create_tag(repo.id, tag=tag, revision=repo.commit, exist_ok=True)
    return Shipment(
        repo=repo.id,
        status="proposed" if pull_request else "committed" if is_changed else "unchanged",
        url=pull_request or url_of(repo.id),
        commit=repo.commit,
        tag=tag,
        variants=tuple(entry.name for entry in manifest.released),
        manifest=manifest,
    )


def _previous_tag(remote: Remote) -> str | None:
    """A merged pull request has none yet, nor has a commit whose run broke off."""
    if not (publication := remote.manifest.publication if remote.manifest else None):
        return None
    if not has_tag(remote.repo.id, publication.tag):
        if damage(remote):
            return publication.previous_tag
        HfApi().create_tag(remote.repo.id, tag=publication.tag, revision=remote.repo.commit, exist_ok=True)
    return publication.tag


def _other_forms(remote: Remote, manifest: Manifest) -> Iterator[str]:
    """Of uploads that no manifest lists: an engine would load a stale shard or index along with ours."""
    for entry in manifest.released:
        if manifest.kind != "GGUF":
            yield from matching(remote.repo.files, _STALE_IN_A_CHECKPOINT)
            continue
        stem = f"{manifest.source.name}-{entry.name}"
        for path in (path for path in remote.repo.files if path.endswith(".gguf")):
            name = path.removeprefix(f"{entry.name}/")
            if name == f"{stem}.gguf" or (name.startswith(f"{stem}-0") and "-of-" in name):
                yield path
