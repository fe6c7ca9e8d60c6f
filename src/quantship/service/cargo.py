"""Moves sets of files between a machine's step store and the shared one."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from quantship import progress
from quantship.errors import DamagedError
from quantship.files import sha256_json
from quantship.manifest.model import FileEntry
from quantship.process import Job
from quantship.publish.folder import entries_of
from quantship.service.shared import Shared
from quantship.store.hashes import hash_user_files, remember_hash
from quantship.store.step import Output, Step, StoredFile
from quantship.store.store import Builder, Store

Cargo = tuple[FileEntry, ...]
# What makes or reads files alike on every machine. Splitting is left out, since it is cheaper than a second transfer.
_TRAVELLING = ("convert", "corpus", "describe", "imatrix", "quantize", "repack", "repair", "scan", "tune")


def send(store: Store, shared: Shared, title: str, files: Mapping[str, StoredFile]) -> Cargo:
    cargo = entries_of(files)
    with progress.activity(f"send {title}") if cargo else nullcontext(progress.Activity(title)) as activity:
        activity.total = sum(file.size_bytes for file in cargo)
        for file in cargo:
            try:
                shared.send(path := files[file.path].path, file, activity.advance)
            except DamagedError:
                if path.is_relative_to(store.home / "store"):
                    os.utime(path)  # the store hashes a file that was touched, and so builds it again
                raise
    return cargo


def send_users_files(store: Store, shared: Shared, title: str, paths: Mapping[str, Path]) -> Cargo:
    hashes = hash_user_files(store.home, list(paths.values()), f"read {title}")
    pairs = zip(paths.items(), hashes, strict=True)
    return send(store, shared, title, {name: StoredFile(path, path.stat().st_size, sha) for (name, path), sha in pairs})


def send_steps(store: Store, shared: Shared) -> dict[str, Cargo]:
    outputs = {key: output for key, output in store.outputs.items() if key.partition("/")[0] in _TRAVELLING}
    return {key: send(store, shared, key.rpartition("-")[0], output.files) for key, output in outputs.items()}


def receive(store: Store, shared: Shared, model: str, title: str, cargo: Cargo) -> Output:
    """As a step, so that it is whole, checked and fetched once."""
    output = store.run(Step("receive", model, title, {"files": _digest(cargo)}), partial(_fetch, shared, cargo))
    for file in output.files.values():
        remember_hash(store.home, file.path, file.sha256)
    return output


class ReceivingStore(Store):
    """Takes the steps that another machine has built from the shared store, and builds the rest."""

    def __init__(self, home: Path, shared: Shared, steps: Mapping[str, Cargo]) -> None:
        super().__init__(home)
        self._shared, self._sent = shared, steps

    def run(self, step: Step, build: Builder, *, resumable: bool = False) -> Output:
        if (cargo := self._sent.get(step.key)) is None:
            return super().run(step, build, resumable=resumable)
        step, fetch = replace(step, device=nullcontext), partial(_fetch, self._shared, cargo)
        if entries_of((output := super().run(step, fetch)).files) == cargo:
            return output
        # This machine has built it before, and rounded in its own way. The verdict must be for the builder's bytes.
        return super().run(replace(step, inputs={**step.inputs, "files": _digest(cargo)}), fetch)


def _digest(cargo: Cargo) -> str:
    return sha256_json({file.path: file.sha256 for file in cargo})


def _fetch(shared: Shared, cargo: Cargo, job: Job) -> dict[str, str]:
    job.activity.total, job.activity.detail = sum(file.size_bytes for file in cargo), "from the shared store"
    for file in cargo:
        shared.fetch(file, job.folder / file.path, job.activity.advance)
    return {file.path: file.sha256 for file in cargo}
