"""Fills a release folder, which is never seen half made."""

from collections.abc import Mapping
from pathlib import Path

from quantship.files import link_or_copy, locked, remove_tree
from quantship.store.step import StoredFile


def fill(folder: Path, stored: Mapping[str, StoredFile], written: Mapping[str, bytes]) -> None:
    """A folder that exists is mended in place, so that what a user has put in it stays."""
    releases = folder.parent.parent
    with locked(releases, "finish its release folder"):
        staging = releases / ".partial"
        remove_tree(staging)
        for path, file in stored.items():
            if not ((folder / path).exists() and (folder / path).samefile(file.path)):
                link_or_copy(file.path, staging / path)
        for path, data in written.items():
            (staging / path).parent.mkdir(parents=True, exist_ok=True)
            (staging / path).write_bytes(data)
        if folder.exists():
            for staged in list(filter(Path.is_file, staging.rglob("*"))):
                destination = folder / staged.relative_to(staging)
                destination.parent.mkdir(exist_ok=True)
                staged.replace(destination)
            remove_tree(staging)
        else:
            folder.parent.mkdir(exist_ok=True)
            staging.rename(folder)
