"""Puts a release on the Hub: every large file first, then one commit for each repo."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.utils import disable_progress_bars

from quantship import progress
from quantship.card.card import settings_of
from quantship.errors import InputError
from quantship.manifest.folders import Folder
from quantship.manifest.merge import holds, merge
from quantship.manifest.model import FileEntry, Manifest, VariantEntry
from quantship.manifest.names import SERVE_RECIPE_NAME
from quantship.publish.access import STATIC_DEPTH, check_access, repo_names, require_visibility
from quantship.publish.commit import addition, as_successor, commit, damage, finish, rendered
from quantship.publish.remote import Remote, has_tag, read_remote
from quantship.publish.retry import retrying
from quantship.publish.serve_recipe import serve_recipe
from quantship.publish.shipment import Shipment
from quantship.publish.verify import may_ship
from quantship.publish.withdraw import rolled_back_tag
from quantship.recipe.publish import PublishSettings
from quantship.store.hashes import hash_user_files
from quantship.store.step import StoredFile
from quantship.variant.modelopt.export import Export

_SMALL_BYTES = 1 << 20
_NO_CLEARANCE = "It may not be public: it needs a pass in vLLM or vllm.waiver, and logits that were scored."


def publish(home: Path, folders: Sequence[Folder], owner: str | None, *, reinstate: bool = False) -> Iterator[Shipment]:
    """Each repo is given as it is done, so that a failure of the next loses nothing."""
    first = folders[0].manifest
    settings = settings_of(first)
    if first.recipe.get("gate", {}).get("depth") == "static":
        raise InputError(STATIC_DEPTH, "Run the release again at another depth.")
    if first.publication:
        raise InputError(f"{folders[0].path} is a copy of a published repo.", "Give the release that was built.")
    repos = repo_names(settings, owner, first.source.name, (folder.kind for folder in folders))
    if first.source.repo is None and not (settings.base_model and (settings.license or first.source_card.license)):
        progress.note("The card will lack a base model or a licence. A recipe's publish section can give both.")
    parcels = [_Parcel(home, folder, repos[folder.kind], settings, reinstate) for folder in folders]
    obstacles = [obstacle for parcel in parcels for obstacle in parcel.obstacles()]
    if obstacles and settings.ship == "all":
        reason = f"The recipe ships all or nothing, and {'; '.join(obstacles)}."
        yield from (Shipment(repo=parcel.repo, status="held back", reason=reason) for parcel in parcels)
        return
    ready = [parcel for parcel in parcels if parcel.is_ready]
    for parcel in ready:
        parcel.require_gated_bytes()
    if ready:
        check_access(settings, (parcel.repo for parcel in ready), first.source.repo)
    with disable_progress_bars():
        for parcel in ready:
            parcel.send_large_files()
        for parcel in parcels:
            reason = f"Nothing in it can ship: {'; '.join(parcel.obstacles()) or 'it has no variant'}."
            yield parcel.deliver() if parcel.is_ready else Shipment(repo=parcel.repo, status="held back", reason=reason)


@dataclass
class _Parcel:
    home: Path
    folder: Folder
    repo: str
    settings: PublishSettings
    reinstate: bool
    has_committed: bool = False

    def __post_init__(self) -> None:
        variants = tuple(map(self._cleared, self.folder.manifest.variants))
        self.folder = replace(self.folder, manifest=self.folder.manifest.model_copy(update={"variants": variants}))

    @property
    def release(self) -> Manifest:
        return self.folder.manifest

    @property
    def is_ready(self) -> bool:
        return bool(self.release.released)

    def obstacles(self) -> list[str]:
        asked = self.release.recipe.get("variants") or ()
        entries = (e for e in self.release.variants if e is not self.release.variants[0] or e.name in asked)
        return [
            f"{entry.name} may not be public" if entry.withdrawn else f"{entry.name} is {entry.status}"
            for entry in entries
            if not entry.released and (entry.verdict == "fail" or entry.withdrawn)
        ]

    def require_gated_bytes(self) -> None:
        files = merge(self.release, None).files
        paths = [self.folder.file(file.path) for file in files]
        for file, path, sha256 in zip(files, paths, hash_user_files(self.home, paths, "check the files"), strict=True):
            if sha256 != file.sha256:
                raise InputError(
                    f"{path} is not the file that the manifest lists, so nothing was published.",
                    "Copy it again, or run the release again.",
                )

    def send_large_files(self) -> None:
        """They are no part of the repo until a commit names them."""
        remote = retrying(self.repo, partial(read_remote, self.repo))
        merged = retrying(self.repo, partial(self._merged, remote))
        there = {file.checksum for file in remote.repo.files.values()}
        large = [file for file in self._own(merged) if file.size_bytes > _SMALL_BYTES and file.sha256 not in there]
        if not large or retrying(self.repo, partial(self._was_rolled_back, remote)):
            return
        with progress.activity(f"upload to {self.repo}") as activity:
            activity.total = sum(file.size_bytes for file in large)
            for file in large:
                activity.detail = file.path
                retrying(self.repo, partial(self._send, file))
                activity.advance(file.size_bytes)

    def deliver(self) -> Shipment:
        with progress.activity(f"commit to {self.repo}"):
            shipment = retrying(self.repo, self._deliver)
        for entry in shipment.manifest.variants if shipment.manifest else ():
            if entry.withdrawn and entry.name in {own.name for own in self.release.released}:
                progress.note(f"{entry.name} was withdrawn, and stays so. `quantship publish --reinstate` ends that.")
        return shipment

    def _cleared(self, entry: VariantEntry) -> VariantEntry:
        if entry.released and not may_ship(entry):
            raise InputError(
                f"The manifest in {self.folder.path} releases {entry.name} with neither a pass nor a waiver.",
                "Run the release again.",
            )
        if entry.released and self.settings.public and entry.clearance == "private":
            return entry.model_copy(update={"released": False, "path": None, "withdrawn": _NO_CLEARANCE})
        return entry

    def _send(self, file: FileEntry) -> None:
        operation = addition(file, self.folder.file(file.path))
        HfApi().preupload_lfs_files(self.repo, [operation], create_pr=self.settings.pull_request)

    def _own(self, merged: Manifest) -> list[FileEntry]:
        release = self.release
        at_hand = {*release.files, *release.held_back, *(file for entry in release.variants for file in entry.files)}
        return [file for file in merged.files if file in at_hand and self.folder.file(file.path).is_file()]

    def _merged(self, remote: Remote) -> Manifest:
        published = remote.manifest
        if published:
            # What someone has deleted or replaced cannot stay on the card.
            intact = [e for e in published.variants if not e.released or all(map(remote.has, e.files))]
            files = tuple(file for file in published.files if remote.has(file))
            published = published.model_copy(update={"variants": tuple(intact), "files": files})
        return merge(self.release, published, reinstate=self.reinstate)

    def _was_rolled_back(self, remote: Remote) -> bool:
        known = {remote.manifest.release, *remote.manifest.earlier} if remote.manifest else {self.release.release}
        is_gone = self.release.release not in known and not self.reinstate
        return is_gone and has_tag(self.repo, rolled_back_tag(self.release))

    def _is_in(self, remote: Remote) -> bool:
        published = remote.manifest
        return published is not None and holds(published, self.release, reinstate=self.reinstate) and not damage(remote)

    def _deliver(self) -> Shipment:
        remote, propose = read_remote(self.repo), self.settings.pull_request
        require_visibility(self.settings, self.repo, remote.is_private)
        if self._is_in(remote):
            return self._finish(remote)
        if self._was_rolled_back(remote):
            reason = "This release was withdrawn from it. `quantship publish --reinstate` brings it back."
            return Shipment(repo=self.repo, status="held back", reason=reason)
        message = f"Release {self.release.release}: {', '.join(entry.name for entry in self.release.released)}"
        if propose and (proposed := self._proposed(message, remote)):
            return proposed
        merged = as_successor(remote, self._merged(remote))
        if barred := [entry.name for entry in merged.released if self.settings.public and entry.clearance == "private"]:
            raise InputError(f"{self.repo} holds {', '.join(barred)}, which may not be public.", "Withdraw it first.")
        manifest, written = rendered(self.home, merged, self._serve_recipe(merged))
        contents = {file.path: self.folder.file(file.path) for file in self._own(merged)}
        self.has_committed = True
        made = commit(remote, manifest, {**contents, **written}, message, propose=propose)
        return self._finish(read_remote(self.repo, made.oid), made.pr_url)

    def _finish(self, remote: Remote, pull_request: str | None = None) -> Shipment:
        shipment = finish(remote, is_changed=self.has_committed, pull_request=pull_request)
        if self.settings.public and remote.is_private and not pull_request:
            self._make_public(remote)
        return shipment

    def _make_public(self, remote: Remote) -> None:
        """Only where the recipe has just changed its mind. A repo that someone has closed stays closed."""
        publication = remote.manifest.publication if remote.manifest else None
        previous = publication.previous_tag if publication and self.has_committed else None
        before = read_remote(self.repo, previous).manifest if previous else None
        if before and not settings_of(before).public:
            HfApi().update_repo_settings(self.repo, private=False)
        else:
            progress.note(f"{self.repo} is private, though the recipe says public. Open it in its settings on the Hub.")

    def _proposed(self, title: str, main: Remote) -> Shipment | None:
        requests = HfApi().get_repo_discussions(self.repo, discussion_type="pull_request", discussion_status="open")
        for request in (request for request in requests if request.title == title):
            remote = read_remote(self.repo, request.git_reference)
            if self._is_in(remote) and remote.repo.commit != main.repo.commit:
                return self._finish(remote, request.url)
        return None

    def _serve_recipe(self, merged: Manifest) -> dict[str, bytes]:
        for entry in (entry for entry in merged.released if merged.kind != "GGUF"):
            files = {f.path: StoredFile(self.folder.file(f.path), f.size_bytes, f.sha256) for f in entry.files}
            export = Export(merged.source.name, entry.name, files["config.json"].path.parent, files)
            return {SERVE_RECIPE_NAME: serve_recipe(merged, export, entry).encode()}
        return {}
