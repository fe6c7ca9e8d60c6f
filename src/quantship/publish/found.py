"""A release that a command names: a folder, an id, or a repo on the Hub."""

from pathlib import Path

from quantship.errors import InputError
from quantship.manifest.folders import Folder, find_release
from quantship.manifest.merge import combine
from quantship.manifest.model import Manifest
from quantship.publish.remote import Remote, has_tag, read_remote
from quantship.publish.retry import retrying
from quantship.recipe.publish import is_hub_name


def find(home: Path, name: str) -> list[Folder] | Remote:
    if folders := find_release(home, name):
        return folders
    repo, _, revision = name.removeprefix("https://huggingface.co/").rstrip("/").partition("@")
    if not is_hub_name(repo, parts=(2,)):
        raise InputError(f"There is no release {name}.", "Give its folder, its id, or a Hub repo as owner/name.")

    def attempt() -> Remote:
        if revision and not has_tag(repo, revision):
            raise InputError(f"{repo} has no revision {revision}.", "Name a branch, a tag or a commit of it.")
        return read_remote(repo, revision or None)

    return retrying(repo, attempt)


def manifest_of(found: list[Folder] | Remote) -> Manifest:
    if isinstance(found, list):
        return combine([folder.manifest for folder in found])
    return retrying(found.repo.id, found.required_manifest)
