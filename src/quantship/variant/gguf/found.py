"""Opens a GGUF that anyone made, and tells a file that is none from one that is damaged."""

import re
from pathlib import Path

from quantship.errors import BadArtifactError, InputError
from quantship.store.hashes import hash_user_files
from quantship.store.step import StoredFile
from quantship.variant.gguf.artifact import Artifact, Gguf, read_parts, type_shares
from quantship.variant.gguf.header import MAGIC, VERSIONS, read_header
from quantship.variant.names import FP8, FP8_GGUF, NVFP4, NVFP4_GGUF

UNQUANTIZED = {"F32", "F16", "BF16"}
_PART = re.compile(r"(?P<stem>.+)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf")
_TYPE_AT_THE_END = re.compile(r"[-._]((UD-)?[IT]?Q\d\w*|B?F(P)?(8|16|32)|(NV|MX)FP4\w*)$", re.IGNORECASE)
_START_BYTES = 4096
_NO_MODELS = {
    "mmproj": "a projector for pictures or sound",
    "imatrix": "an importance matrix",
    "adapter": "a LoRA adapter",
}
_NO_MODEL_ARCHITECTURES = {"clip": _NO_MODELS["mmproj"], "controlvector": "a control vector"}


def open_gguf(home: Path, path: Path) -> Artifact:
    """`path` is the file, or any part of a split one."""
    paths, gguf = open_headers(path)
    hashes = hash_user_files(home, paths, "read the GGUF")
    files = tuple(StoredFile(part, part.stat().st_size, sha256) for part, sha256 in zip(paths, hashes, strict=True))
    return Artifact(model_of(path), variant_of(gguf, stem_of(path)), files)


def open_headers(path: Path, *, needs_data: bool = True) -> tuple[list[Path], Gguf]:
    """The model's parts and their headers. It reads no weights."""
    # Links stay as they are: in the Hub's cache, only they have the parts' names.
    path = path.expanduser().absolute()
    _require_gguf(path)
    paths = _parts(path, needs_data)
    gguf = read_parts(paths, needs_data=needs_data)
    if kind := _NO_MODELS.get(gguf.text("general.type")) or _NO_MODEL_ARCHITECTURES.get(gguf.architecture):
        raise InputError(f"{path.name} is {kind}, not a model.", "Give the model's own GGUF.")
    if not gguf.tensors:
        raise BadArtifactError("file", f"{path.name} holds no tensors.")
    return paths, gguf


def model_of(path: Path) -> str:
    return _TYPE_AT_THE_END.sub("", stem_of(path))[:100] or "model"


def stem_of(path: Path) -> str:
    """The file's name, without a part's number and the extension."""
    return match["stem"] if (match := _PART.fullmatch(path.name)) else path.name.removesuffix(".gguf")


def part_names(name: str) -> list[str]:
    """Of all parts, as the name of any one tells."""
    match = _PART.fullmatch(name)
    if not match or not 0 < int(match["number"]) <= int(match["count"]):
        return [name]
    return [f"{match['stem']}-{number:05}-of-{match['count']}.gguf" for number in range(1, int(match["count"]) + 1)]


def _require_gguf(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(_START_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Give the path of a GGUF file.") from error
    has_version = int.from_bytes(start[4:8], "little") in VERSIONS and start[12:16] == start[20:24] == bytes(4)
    has_first_key = b"\x14\0\0\0\0\0\0\0general.architecture" in start[:64]
    if not (start.startswith(MAGIC) or has_version or has_first_key):
        what, next_step = _what_it_is(start)
        raise InputError(f"{path.name} is not a GGUF file{what}.", next_step)


def _what_it_is(start: bytes) -> tuple[str, str]:
    if not start:
        return ": it is empty", "Download or copy it again."
    if start.startswith(b"version https://git-lfs"):
        return ": it is a Git LFS pointer", "Fetch the file itself, with `git lfs pull` or `hf download`."
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return ": it is an HTML page", "Download the file itself, from an address with /resolve/ and not /blob/."
    if start[4:9] == b"\0\0\0\0{":
        return ": it looks like safetensors", "Give the checkpoint's folder, or convert it with `quantship release`."
    return f": it begins with {start[:4]!r}", "Give the path of a GGUF file."


def _parts(path: Path, needs_data: bool) -> list[Path]:
    count = read_header(path, needs_data=needs_data).metadata.get("split.count")
    if not isinstance(count, int) or count <= 1:
        return [path]
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count:
        names = f"NAME-00001-of-{count:05}.gguf and so on"
        raise BadArtifactError("file", f"{path.name} is one of {count} parts, which llama.cpp finds only as {names}.")
    if missing := [part.name for part in paths if not part.is_file()]:
        rest = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise BadArtifactError("file", f"A part is missing: {missing[0]}{rest}. Put all {count} in one folder.")
    return paths


def variant_of(gguf: Gguf, stem: str) -> str:
    name = gguf.declared_type or next(iter(type_shares(gguf.tensors.values())), "unknown")
    if name == NVFP4:
        return NVFP4_GGUF
    # Nothing in the header tells the FP8 repack from a BF16 file.
    return FP8_GGUF if name == "BF16" and re.search(rf"(?<![A-Z]){FP8}(?!\d)", stem.upper()) else name
