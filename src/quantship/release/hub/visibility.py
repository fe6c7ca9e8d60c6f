"""Keeps private sources, data sets and history out of public repos, and restricts access if the source is gated."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from huggingface_hub import HfApi
from huggingface_hub import errors as hub_errors

from quantship.api.manifest import MANIFEST_NAME, Manifest
from quantship.api.source_entry import SourceEntry
from quantship.core import progress
from quantship.core.errors import InputError
from quantship.recipe.model import DATASET_PREFIX, PublishSettings
from quantship.release.card.metadata import read_publish_settings
from quantship.release.hub.remote import Remote
from quantship.source.card import SourceCard
from quantship.source.files import format_names
from quantship.source.hub import list_repo
from quantship.source.privacy import has_private_values

_TEXTS = ("calibration", "evaluation")
_UNNAMED_DATASET = "(a private data set)"


@dataclass(frozen=True)
class SourceAccess:
    """Who may read a source on the Hub."""

    name: str
    """The source's name in publish.public_sources."""
    is_private: bool = False
    gate: Literal["auto", "manual", False] = False
    is_only_named: bool = False

    def may_be_public(self, settings: PublishSettings) -> bool:
        is_named = self.name.lower() in (name.lower() for name in settings.public_sources)
        return is_named or not (self.is_private or self.gate)


def list_source_access(source: SourceEntry, card: SourceCard) -> list[SourceAccess]:
    """Ask the Hub who may read the source and its base models."""
    own = _fetch_access(source, card)
    if not source.base:
        return [own]
    bases = list_source_access(source.base, SourceCard())
    if source.is_adapter:
        return [own, *bases]
    # The release holds none of this base model's weights, but its manifest has the name.
    return [own, *(replace(base, is_only_named=True) for base in bases if base.is_private)]


def _fetch_access(source: SourceEntry, card: SourceCard) -> SourceAccess:
    """Ask the Hub who may read the source now. A local folder counts as gated if its card has access terms."""
    if not (repo := source.repo or source.cached_repo):
        return SourceAccess(source.name, gate="manual" if card.access_terms else False)
    try:
        info = HfApi().model_info(repo)
    except hub_errors.GatedRepoError:
        return SourceAccess(repo, gate="manual")
    except hub_errors.RepositoryNotFoundError:
        return SourceAccess(repo, is_private=True)
    return SourceAccess(repo, bool(info.private), info.gated or False)


def require_public_source(settings: PublishSettings, sources: Iterable[SourceAccess]) -> None:
    if access := next((each for each in sources if not each.may_be_public(settings)), None):
        role, exposed = ("base model", "name") if access.is_only_named else ("source", "quants")
        raise InputError(
            f"The {role} {access.name} is {'private' if access.is_private else 'gated'}, "
            f"and publish.public would make its {exposed} public.",
            f"To allow that, add `public_sources: [{access.name}]` to the recipe's publish section. "
            "Otherwise set publish.public to false.",
        )


def without_private_datasets(manifest: Manifest, settings: PublishSettings) -> Manifest:
    """Take the names of private calibration and evaluation data sets out of a public release. Their hashes stay."""
    for part in _TEXTS:
        if _find_private_dataset(manifest.recipe, part, settings):
            recipe = manifest.recipe | {part: manifest.recipe[part] | {"dataset": _UNNAMED_DATASET}}
            text = getattr(manifest, part)
            unnamed = text.model_copy(update={"origin": _UNNAMED_DATASET}) if text else None
            manifest = manifest.model_copy(update={"recipe": recipe, part: unnamed})
    return manifest


def _find_private_dataset(recipe: dict[str, Any], part: str, settings: PublishSettings) -> str | None:
    """Return the repo of the calibration or evaluation data set, if it is private and not in publish.public_sources."""
    dataset = (recipe.get(part) or {}).get("dataset") or ""
    if not (repo := re.match(r"[^/@]+/[^/@]+", dataset.removeprefix(DATASET_PREFIX))):
        return None
    try:
        is_private = bool(HfApi().dataset_info(repo[0]).private)
    except hub_errors.GatedRepoError:
        return None  # anyone can see its name
    except hub_errors.RepositoryNotFoundError:
        is_private = True
    return None if SourceAccess(repo[0], is_private).may_be_public(settings) else repo[0]


def require_visibility(settings: PublishSettings, repo: str, is_private: bool) -> None:
    if not is_private and not settings.public:
        raise InputError(
            f"{repo} is public, but publish.public is false.",
            "Set publish.public to true in the recipe, or make the repo private.",
        )


def copy_gate(remote: Remote, settings: PublishSettings, release: Manifest) -> None:
    """Turn on the Hub's gated access if the source has it. The Hub shows a card's access terms only on a gated repo."""
    is_wanted = settings.public and settings.keep_gate and not remote.is_gated
    sources = list_source_access(release.source, release.source_card) if is_wanted else []
    if gate := next((each.gate for each in sources if each.gate), None):
        HfApi().update_repo_settings(remote.repo.id, gated=gate)
        progress.note(f"{remote.repo.id} is gated like its source, with {gate} approval.")


def make_public(repo: str, settings: PublishSettings, previous: Manifest | None) -> None:
    """Make the repo public, but only if publish.public has just become true and its history holds nothing private.

    A repo that someone made private by hand stays private.
    """
    if previous is None or read_publish_settings(previous).public:
        progress.note(f"{repo} is private, although publish.public is true. Make it public in its settings on the Hub.")
    elif secret := next(_scan_history(repo, settings), None):
        next_step = "Publish to another repo, or make this one public in its settings on the Hub."
        progress.note(f"{repo} stays private: its history holds {secret}. {next_step}")
    else:
        HfApi().update_repo_settings(repo, private=False)


def _scan_history(repo: str, settings: PublishSettings) -> Iterator[str]:
    """Describe each piece of private content in the repo's history.

    Every branch, tag and pull request is searched, since a public repo shows them all.
    """
    revisions = list(_list_revisions(repo))
    with_manifests = {each.repo.files.get(MANIFEST_NAME): each for each in revisions}
    manifests = [each.manifest for each in with_manifests.values() if each.manifest]
    cleared = {entry.files for manifest in manifests for entry in manifest.released if entry.clearance == "public"}
    for manifest in manifests:
        if uncleared := [entry.name for entry in manifest.released if entry.files not in cleared]:
            yield f"{', '.join(uncleared)} without the tests that a public release needs"
        if manifest.recipe.get("gate", {}).get("probe_files") and not settings.include_probes:
            yield "your own probes"
        for dataset in filter(None, (_find_private_dataset(manifest.recipe, part, settings) for part in _TEXTS)):
            yield f"the name of the private data set {dataset}, which publish.public_sources does not name"
    for manifest in {manifest.source.origin: manifest for manifest in manifests}.values():
        for access in list_source_access(manifest.source, manifest.source_card):
            if not access.may_be_public(settings):
                exposed = "the name" if access.is_only_named else "quants"
                yield f"{exposed} of {access.name}, which publish.public_sources does not name"
    known = {file.sha256 for manifest in manifests for file in manifest.files}
    versions = {(path, file): each for each in revisions for path, file in each.repo.files.items()}
    unlisted = {
        path
        for (path, _), each in versions.items()
        if path != ".gitattributes"
        and not (path == MANIFEST_NAME and with_manifests[each.repo.files[path]].manifest)
        and each.sha256(path) not in known
    }
    if unlisted:
        yield f"files that no manifest lists ({format_names(sorted(unlisted))})"
    if leaking := {path for (path, _), each in versions.items() if has_private_values(path, each.repo.open)}:
        yield f"local paths, or names of base models or data sets ({format_names(sorted(leaking))})"


def _list_revisions(repo: str) -> Iterator[Remote]:
    api = HfApi()
    refs = api.list_repo_refs(repo, include_pull_requests=True)
    heads = {ref.target_commit for ref in (*refs.branches, *refs.tags, *refs.converts, *(refs.pull_requests or ()))}
    commits: set[str] = set()
    for head in heads:
        if head not in commits:
            commits |= {head, *(commit.commit_id for commit in api.list_repo_commits(repo, revision=head))}
    for commit in sorted(commits):
        with suppress(hub_errors.RevisionNotFoundError):  # the history was squashed meanwhile
            yield Remote(list_repo(repo, commit), is_private=True)
