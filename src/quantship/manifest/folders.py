"""A release on this disk, found by its path or its id."""

import re
from dataclasses import dataclass
from pathlib import Path

from quantship.errors import InputError
from quantship.files import sha256_json
from quantship.manifest.model import MANIFEST_NAME, Manifest
from quantship.manifest.names import HELD_BACK
from quantship.manifest.released import read_manifest
from quantship.recipe.publish import RepoKind

_ID = re.compile(r"[0-9a-f]{12}")


@dataclass(frozen=True)
class Folder:
    path: Path
    manifest: Manifest

    @property
    def kind(self) -> RepoKind:
        return self.manifest.kind

    def file(self, name: str) -> Path:
        held_back = self.path.parent / HELD_BACK / self.path.name / name
        return held_back if held_back.exists() and not (self.path / name).exists() else self.path / name


def find_release(home: Path, name: str) -> list[Folder]:
    """Nothing where `name` is neither a path nor an id. The GGUFs come first."""
    # Not resolved: a downloaded release is links into a cache.
    path = Path(name).expanduser().absolute()
    if _ID.fullmatch(name) and not path.exists():
        path = next((home / "releases").glob(f"*/{name}"), path)
    if not name or not path.exists():
        return []
    if path.is_file():
        manifests = [path] if path.name == MANIFEST_NAME else []
    else:
        manifests = list(path.glob(MANIFEST_NAME)) or sorted(path.glob(f"*/{MANIFEST_NAME}"))
    if not manifests:
        raise InputError(f"{path} is no release: it holds no {MANIFEST_NAME}.", "Give a folder that quantship made.")
    folders = sorted(map(_open, manifests), key=lambda folder: folder.kind != "GGUF")
    if len({folder.manifest.release for folder in folders}) > 1:
        raise InputError(f"{path} holds the folders of several releases.", "Give one of them.")
    return folders


def open_release(home: Path, name: str) -> list[Folder]:
    if folders := find_release(home, name):
        return folders
    raise InputError(f"There is no release {name}.", f"Give its folder, or its id; they are in {home / 'releases'}.")


def _open(path: Path) -> Folder:
    manifest = read_manifest(path)
    if manifest.release is None:
        # A manifest from before this key has its id in the path only.
        name = path.parent.parent.name
        identity = name if _ID.fullmatch(name) else sha256_json(manifest.model_dump(mode="json"))[:12]
        manifest = manifest.model_copy(update={"release": identity})
    return Folder(path.parent, manifest)
