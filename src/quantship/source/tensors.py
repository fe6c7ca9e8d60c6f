"""Reads the names, dtypes and shapes of a source's tensors from its safetensors, GGUF or pickle headers.

`plan`, `fit` and the preflight checks need the shapes before weights are downloaded or torch is installed. So pickles
are parsed here, without running any of their code. Only torch loads weights, in scripts/pickle_to_safetensors.py.
"""

import io
import json
import math
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple

from quantship.core.errors import InputError, raise_together
from quantship.source.gguf import read_headers
from quantship.source.hub import HubRepo, NoRangesError
from quantship.source.source import Source

Shapes = dict[str, tuple[int, ...]]
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_REQUESTS_AT_ONCE = 16  # a large model has a hundred files
# These model types store attention masks as tensors, which are skipped. The converter fails on GPT-2's masks.
_MASK_SUFFIXES = {
    "gpt2": (".attn.bias", ".attn.masked_bias"),
    "gpt_neox": (".attention.bias", ".attention.masked_bias"),
}
NOT_THE_LANGUAGE_MODEL = re.compile(r"vision|visual|audio|connector|projector")
OUTPUT = re.compile(r"(^|\.)(lm_head|embed_out|output)\.weight$")
EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|embeddings|embed_in|wte|word_embeddings|tok_embeddings|token_embd)\.weight$"
)
ITEM_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "I64": 8, "I32": 4, "I16": 2, "I8": 1, "U8": 1, "BOOL": 1}
_STORAGES = ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
_DTYPES = {f"{name}Storage": dtype for name, dtype in zip(_STORAGES, ITEM_BYTES, strict=True)}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_PICKLE_BYTES = 1 << 26


class Entry(NamedTuple):
    """One tensor's description, without its data."""

    dtype: str
    shape: tuple[int, ...]
    size_bytes: int


Entries = Mapping[str, Entry]


def mask_suffixes(source: Source) -> tuple[str, ...]:
    return _MASK_SUFFIXES.get(str(source.config.get("model_type")), ())


def source_bits(source: Source) -> int:
    dtype = source.text_config.get("dtype") or source.text_config.get("torch_dtype") or "float32"
    return 16 if "16" in str(dtype) else 32


def select_language_model(shapes: Shapes) -> Shapes:
    return {tensor: shape for tensor, shape in shapes.items() if not NOT_THE_LANGUAGE_MODEL.search(tensor)} or shapes


def guess_shapes_from_file_size(source: Source) -> Shapes:
    parameters = 8 * source.weight_bytes // source_bits(source)
    return {"weights": (parameters // 256, 256)}


def read_shapes(source: Source) -> Shapes | None:
    entries = read_entries(source)
    return None if entries is None else shapes_of(entries)


def shapes_of(entries: Mapping[str, Entry]) -> Shapes:
    return {name: entry.shape for name, entry in entries.items()}


def read_entries(source: Source, *, needs_data: bool = True) -> dict[str, Entry] | None:
    """Return each tensor's dtype, shape and size, or None for pickles on a server that ignores range requests.

    Unless `needs_data` is set, a safetensors file may end after its header.
    """
    if source.merge:
        return source.rename_tensors(source.merge.updates.entries)
    if source.is_gguf:
        tensors = read_headers(source.open, source.weight_sizes).tensors
        return {name: Entry(each.type_name, each.shape[::-1], each.size_bytes) for name, each in tensors.items()}

    def read(name: str) -> dict[str, Entry] | InputError:
        try:
            if name.endswith(".safetensors"):
                header = io.BytesIO(_fetch_header(source, name))
                return safetensors_entries(header, source.files[name] if needs_data else None)
            with source.open(name) as file:
                return _pickled_entries(source, list_pickled_tensors(file, source.files[name]))
        except UnsafePickleError as error:
            cause = f"{name} holds more than weights, and is unsafe to load: {error}."
            return InputError(cause, "If you trust the file, load it yourself and save it with save_pretrained.")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            kind = "safetensors" if name.endswith(".safetensors") else "PyTorch"
            return InputError(f"{name} is not a valid {kind} file: {error}.", "Download or copy it again.")

    try:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            files = list(pool.map(read, source.weights))
    except NoRangesError:
        return None
    raise_together([file for file in files if isinstance(file, InputError)])
    entries = source.rename_tensors(
        {name: each for file in files if isinstance(file, dict) for name, each in file.items()}
    )
    return {name: entry for name, entry in entries.items() if not name.endswith(mask_suffixes(source))}


def _fetch_header(source: Source, name: str) -> bytes:
    """Return a safetensors header with its length prefix. One on the Hub is requested only once."""
    known = source.location.headers if isinstance(source.location, HubRepo) else {}
    if name not in known:
        with source.open(name) as file:
            known[name] = _read_header_bytes(file)
    return known[name]


def safetensors_header(entries: Mapping[str, Entry]) -> bytes:
    """Encode a safetensors header, with its length prefix, for tensors that are stored in this order."""
    header, end = dict[str, object](__metadata__={"format": "pt"}), 0
    for name, entry in entries.items():
        header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end + entry.size_bytes]}
        end += entry.size_bytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    return len(encoded).to_bytes(8, "little") + encoded


def _read_header_bytes(file: BinaryIO) -> bytes:
    length = int.from_bytes(prefix := file.read(8), "little")
    if not 0 < length <= _MAX_HEADER_BYTES:
        raise ValueError("it has no header, or one of over 100 MB")
    if len(text := file.read(length)) < length:
        raise ValueError("it is cut short")
    return prefix + text


def read_safetensors_header(file: BinaryIO) -> tuple[dict[str, Any], int]:
    """Return the unvalidated header, and the offset at which the data starts."""
    encoded = _read_header_bytes(file)
    header = json.loads(encoded[8:])
    header.pop("__metadata__", None)
    return header, len(encoded)


def safetensors_entries(file: BinaryIO, size_bytes: int | None) -> dict[str, Entry]:
    header, start = read_safetensors_header(file)
    end = start + max((info["data_offsets"][1] for info in header.values()), default=0)
    if size_bytes is not None and end > size_bytes:
        raise ValueError(f"it is cut short, at {size_bytes:,} of {end:,} bytes")
    return {tensor: _make_entry(info["dtype"], info["shape"], info["data_offsets"]) for tensor, info in header.items()}


def _make_entry(dtype: str, shape: Sequence[int], offsets: Sequence[int]) -> Entry:
    if any(type(number) is not int or number < 0 for number in (*shape, offsets[1] - offsets[0])):
        raise ValueError("a tensor has an invalid shape or offset")
    return Entry(dtype, tuple(shape), offsets[1] - offsets[0])


class Storage(NamedTuple):
    key: str
    dtype: str
    items: int

    @property
    def size_bytes(self) -> int:
        return self.items * ITEM_BYTES[self.dtype]


class PickledTensor(NamedTuple):
    """A view of a storage. The offset and the strides count elements, not bytes."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class UnsafePickleError(ValueError):
    """The pickle holds something other than named tensors."""


def _pickled_entries(source: Source, tensors: Mapping[str, PickledTensor]) -> dict[str, Entry]:
    """Describe a pickle's tensors, without the tied output weights and rotary buffers that safetensors files omit."""
    embeddings = [tensor for name, tensor in tensors.items() if EMBEDDING.search(name)]
    entries = {}
    for name, tensor in tensors.items():
        is_tied = OUTPUT.search(name) and tensor in embeddings and source.text_config.get("tie_word_embeddings", True)
        if not is_tied and not name.endswith(".rotary_emb.inv_freq"):
            dtype = tensor.storage.dtype
            entries[name] = Entry(dtype, tuple(tensor.shape), math.prod(tensor.shape) * ITEM_BYTES[dtype])
    return entries


def list_pickled_tensors(file: BinaryIO, size_bytes: int) -> dict[str, PickledTensor]:
    """List a PyTorch pickle's tensors by name. Raise ValueError if the file is damaged."""
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    try:
        return _list_zip(file) if is_zip else _list_legacy(file, size_bytes)
    except zipfile.BadZipFile as error:
        raise ValueError("it is cut short") from error
    except (pickle.UnpicklingError, EOFError, RecursionError, OverflowError, MemoryError) as error:
        raise ValueError("it was not written by torch.save") from error


def _list_zip(file: BinaryIO) -> dict[str, PickledTensor]:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if members["data.pkl"].file_size > _MAX_PICKLE_BYTES:
            raise ValueError("its list of tensors is over 64 MiB")
        tensors = _validate_tensors(_ListingUnpickler(io.BytesIO(archive.read(members["data.pkl"]))).load())
    for tensor in tensors.values():
        member = members[f"data/{tensor.storage.key}"]
        if member.compress_type or member.file_size < tensor.storage.size_bytes:
            raise ValueError("its tensors are compressed or cut short")
    return tensors


def _list_legacy(file: BinaryIO, size_bytes: int) -> dict[str, PickledTensor]:
    """List the tensors of a file from before torch 1.6: five pickles, then each storage after its 8-byte length."""
    if _ListingUnpickler(file).load() != _LEGACY_MAGIC:
        raise pickle.UnpicklingError
    _protocol, _system, state, keys = (_ListingUnpickler(file).load() for _ in range(4))
    tensors = _validate_tensors(state)
    storages = {tensor.storage.key: tensor.storage for tensor in tensors.values()}
    if file.tell() + sum(8 + storages[key].size_bytes for key in keys) > size_bytes:
        raise ValueError("it is cut short")
    return tensors


def _validate_tensors(state: object) -> dict[str, PickledTensor]:
    items = state.items() if isinstance(state, dict) else ()
    tensors = {name: value for name, value in items if isinstance(value, PickledTensor)}
    if not tensors:
        raise UnsafePickleError("it is not a state dict of named tensors")
    for name, (storage, offset, shape, strides) in tensors.items():
        numbers = (offset, storage.items, *shape, *strides)
        if not isinstance(name, str) or any(type(number) is not int or number < 0 for number in numbers):
            raise ValueError("a tensor has an invalid shape or offset")
        last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if math.prod(shape) and last >= storage.items:
            raise ValueError(f"{name} extends past the end of its data")
    return tensors


class _ListingUnpickler(pickle.Unpickler):
    """Unpickles a checkpoint without torch, to list its tensors. Refuses any class that weights do not need."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict
            case "torch._utils._rebuild_tensor_v2":
                return lambda *arguments: PickledTensor(*arguments[:4])
            case "torch._utils._rebuild_parameter":
                return lambda tensor, *_: tensor
            case other:
                raise UnsafePickleError(f"it refers to the Python object {other[:100]!r}")

    def persistent_load(self, identity: Any) -> Storage:
        _, dtype, key, _, items, *_ = identity
        if dtype not in ITEM_BYTES:
            raise pickle.UnpicklingError
        return Storage(str(key), dtype, items)
