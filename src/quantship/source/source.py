"""Finds a source and decides which files it needs, without reading any weights."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantship.errors import InputError
from quantship.recipe.model import SourceSettings
from quantship.source.hub import HubRepo, open_repo
from quantship.source.selection import mtp_files, support_files, weight_files
from quantship.text_files import parse_json_object, read_text


@dataclass(frozen=True)
class Source:
    name: str
    location: HubRepo | Path
    files: Mapping[str, int]
    """The size of each needed file."""
    weights: tuple[str, ...]
    config: Mapping[str, Any]
    export_only: tuple[str, ...] = ()
    """The files that a Hugging Face export carries along, and that no GGUF is made from."""

    @property
    def is_local(self) -> bool:
        return isinstance(self.location, Path)

    @property
    def pinned(self) -> str:
        """Names this source again, whatever has been pushed since."""
        if isinstance(self.location, Path):
            return str(self.location)
        return f"{self.location.id}@{self.location.commit}"

    @property
    def text_config(self) -> Mapping[str, Any]:
        return {**self.config, **(self.config.get("text_config") or {})}

    @property
    def context_tokens(self) -> int | None:
        lengths = (self.text_config.get(key) for key in ("max_position_embeddings", "n_positions", "n_ctx"))
        return next((length for length in lengths if isinstance(length, int) and length > 0), None)

    @property
    def has_vision(self) -> bool:
        return any(
            config.get(key)
            for config in (self.config, self.config.get("thinker_config") or {})
            for key in ("vision_config", "vision_encoder")
        )


def resolve_source(text: str, settings: SourceSettings) -> Source:
    """`text` is a folder, or `owner/name` with an optional `@revision`."""
    folder = Path(text).expanduser()
    if text and folder.is_dir():
        return _local_source(Path(os.path.normpath(folder.absolute())), settings)
    if folder.is_file():
        raise InputError(f"{text} is a file.", "Give the checkpoint's folder, or a Hub repo as owner/name.")
    match = re.fullmatch(r"(?:https://huggingface\.co/)?(\w[\w.-]*(?:/[\w.-]+)?)/?(?:@(.+))?", text)
    if not match:
        raise InputError(f"There is no folder {text}.", "Give a checkpoint's folder, or a Hub repo as owner/name.")
    return hub_source(open_repo(match[1], match[2]), settings)


def _local_source(folder: Path, settings: SourceSettings) -> Source:
    paths = filter(Path.is_file, (*folder.glob("*"), *folder.glob("*/*")))
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}
    return _select(folder.name, folder, sizes, lambda name: read_text(folder / name), settings)


def hub_source(repo: HubRepo, settings: SourceSettings) -> Source:
    def read(name: str) -> str:
        with tempfile.TemporaryDirectory() as folder:
            repo.fetch(name, Path(folder))
            return read_text(Path(folder, name))

    sizes = {name: file.size_bytes for name, file in repo.files.items()}
    return _select(repo.id.rpartition("/")[2], repo, sizes, read, settings)


def _select(
    name: str, location: HubRepo | Path, sizes: dict[str, int], read: Callable[[str], str], settings: SourceSettings
) -> Source:
    origin = str(location) if isinstance(location, Path) else location.id

    def read_json(file: str) -> dict[str, Any]:
        return parse_json_object(read(file), f"{file} of {origin}")

    if "config.json" not in sizes:
        raise InputError(
            f"{origin} has no config.json.", "Give a full checkpoint, as transformers' save_pretrained writes it."
        )
    config = read_json("config.json")
    weights = weight_files(origin, sizes, read_json)
    common = {*weights, *support_files(sizes, settings)}
    export_only = tuple(file for file in mtp_files(sizes) if file not in common)
    needed = {file: sizes[file] for file in sorted({*common, *export_only})}
    shards = tuple(file for file in weights if not file.endswith(".json"))
    return Source(name, location, needed, shards, config, export_only)
