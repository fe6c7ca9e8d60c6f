"""The newest checkpoint in a folder that a training run writes to."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from quantship.errors import InputError
from quantship.files import sha256_json
from quantship.recipe.model import SourceSettings
from quantship.source.source import resolve_source
from quantship.source.tensors import read_shapes
from quantship.store.hashes import hash_user_files
from quantship.watch.sighting import Sighting, deciding_files
from quantship.watch.watch_list import Entry

_NUMBER = re.compile(r"\d+")
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def sight_folder(home: Path, entry: Entry) -> Sighting:
    assert entry.folder
    try:
        checkpoint = _newest(entry.folder, entry.match or ["*"])
        files = {path.name: path.stat() for path in checkpoint.iterdir() if path.is_file() and _is_of_the_model(path)}
    except OSError as error:  # a trainer deletes its older checkpoints
        raise _unreadable(error) from error
    # Unlike the modification time, the change time cannot be carried over by a copy.
    facts = {name: (status.st_size, status.st_ctime_ns) for name, status in files.items()}
    return Sighting(
        entry.key,
        entry,
        f"{checkpoint.relative_to(entry.folder)} {sha256_json(facts)[:12]}",
        str(checkpoint),
        partial(_content, home, checkpoint),
        entry.model,
        changed_at=max((status.st_ctime for status in files.values()), default=None),
    )


def _newest(folder: Path, patterns: Sequence[str]) -> Path:
    """Of names that differ in their numbers only, the highest. Of those and the folder itself, the one written last."""
    inside = (path for pattern in patterns for path in folder.glob(pattern) if not path.name.startswith((".", "tmp-")))
    written = {path: max(times) for path in (folder, *inside) if (times := _weight_times(path))}
    names = {path: path.relative_to(folder).as_posix() for path in written}
    in_order = sorted(written, key=lambda path: [int(number) for number in _NUMBER.findall(names[path])])
    if not (highest := {_NUMBER.sub("#", names[path]): path for path in in_order}):
        raise InputError(f"{folder} holds no checkpoint.", "Save one in it or directly below it, or set `match`.")
    return max(highest.values(), key=written.__getitem__)


def _weight_times(folder: Path) -> list[float]:
    return [path.stat().st_mtime for pattern in _WEIGHTS for path in folder.glob(pattern)]


def _is_of_the_model(path: Path) -> bool:
    """A log beside it may never stop changing."""
    return not (path.suffix in (".log", ".out", ".err", ".jsonl", ".csv") or "tfevents" in path.name)


def _content(home: Path, checkpoint: Path, _head: str, settings: SourceSettings) -> str:
    source = resolve_source(str(checkpoint), settings)
    names = deciding_files(source)
    try:
        read_shapes(source)  # refuses a file that is cut short
    except OSError as error:
        raise _unreadable(error) from error
    hashes = hash_user_files(home, [checkpoint / name for name in names], f"read {checkpoint}")
    return sha256_json(dict(zip(names, hashes, strict=True)))


def _unreadable(error: OSError) -> InputError:
    return InputError(f"Cannot read {error.filename}: {error.strerror}.", "Check the folder, and who may read it.")
