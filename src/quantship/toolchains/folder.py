"""A toolchain's folder is built once, in place, and counts as finished only when its marker is there.

Builds hold absolute paths, so they cannot be made under a temporary name and renamed.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from quantship import progress
from quantship.files import locked, remove_tree, sha256_json, write_atomically
from quantship.locations import toolchains_folder
from quantship.process import Job

MARKER = "finished.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class ToolchainFolder:
    name: str
    inputs: Mapping[str, object]
    """Everything that decides the content. Other inputs give another folder."""

    @property
    def path(self) -> Path:
        return toolchains_folder() / f"{self.name}-{sha256_json([FORMAT_VERSION, self.inputs])[:12]}"

    @property
    def is_finished(self) -> bool:
        return (self.path / MARKER).is_file()

    def ensure(self, title: str, build: Callable[[Job], None], *, resumable: bool = False) -> Path:
        """`resumable` keeps what an interrupted attempt left, for a builder that knows what of it is sound."""
        path = self.path
        if self.is_finished:
            return path
        with locked(path, title):
            if not self.is_finished:
                reason = "the last attempt did not finish" if path.exists() else "first need"
                if not resumable:
                    remove_tree(path)
                path.mkdir(exist_ok=True)
                log = path.with_name(f"{path.name}.log")
                log.write_bytes(b"")
                with progress.activity(title, reason) as activity:
                    build(Job(path, log, activity))
                write_atomically(path / MARKER, json.dumps({"version": FORMAT_VERSION, "inputs": self.inputs}))
        return path
