"""The tensors in PyTorch's pickles, found without torch and without running anything that they name."""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

ITEM_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "I64": 8, "I32": 4, "I16": 2, "I8": 1, "U8": 1, "BOOL": 1}
_STORAGES = ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
_DTYPES = {f"{name}Storage": dtype for name, dtype in zip(_STORAGES, ITEM_BYTES, strict=True)}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MOST_PICKLE_BYTES = 1 << 26
_ZIP_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class Storage:
    key: str
    dtype: str
    items: int


@dataclass(frozen=True)
class View:
    """A tensor. Its numbers count items of the storage."""

    storage: Storage
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.storage.dtype]


@dataclass(frozen=True)
class Pickled:
    views: dict[str, View]
    offset_of: Callable[[Storage], int]
    """In the file, which must still be open."""


class ForeignObjectError(ValueError):
    """It holds more than weights."""


def read_pickled(file: BinaryIO, size_bytes: int) -> Pickled:
    """Raises ValueError for a file that is damaged."""
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    try:
        return _from_zip(file) if is_zip else _from_legacy(file, size_bytes)
    except zipfile.BadZipFile as error:
        raise ValueError("it is cut short") from error
    except (pickle.UnpicklingError, EOFError, RecursionError, OverflowError, MemoryError) as error:
        raise ValueError("it is no checkpoint of PyTorch's") from error


def _from_zip(file: BinaryIO) -> Pickled:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if members["data.pkl"].file_size > _MOST_PICKLE_BYTES:
            raise ValueError("its list of tensors is over 64 MiB")
        views = _views(_WeightsOnly(io.BytesIO(archive.read(members["data.pkl"]))).load())
    for storage in (view.storage for view in views.values()):
        member = members[f"data/{storage.key}"]
        if member.compress_type or member.file_size < storage.items * ITEM_BYTES[storage.dtype]:
            raise ValueError("its tensors are compressed or cut short")

    def offset_of(storage: Storage) -> int:
        file.seek(start := members[f"data/{storage.key}"].header_offset)
        return start + _ZIP_HEADER.size + int(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))))

    return Pickled(views, offset_of)


def _from_legacy(file: BinaryIO, size_bytes: int) -> Pickled:
    """Five pickles, and then each storage after its length."""

    def loaded() -> Iterator[Any]:
        while True:
            yield _WeightsOnly(file).load()

    parts = loaded()
    if next(parts) != _LEGACY_MAGIC:
        raise pickle.UnpicklingError
    _, _, views, keys = next(parts), next(parts), _views(next(parts)), next(parts)
    storages, offsets, end = {view.storage.key: view.storage for view in views.values()}, {}, file.tell()
    for storage in (storages[key] for key in keys):
        offsets[storage.key] = end + 8
        end += 8 + storage.items * ITEM_BYTES[storage.dtype]
    if end > size_bytes:
        raise ValueError("it is cut short")
    return Pickled(views, lambda storage: offsets[storage.key])


def _views(state: object) -> dict[str, View]:
    if not isinstance(state, dict) or not (views := {k: v for k, v in state.items() if isinstance(v, View)}):
        raise ForeignObjectError("it holds no tensors by name")
    for name, view in views.items():
        numbers = (view.first, view.storage.items, *view.shape, *view.strides)
        if not isinstance(name, str) or any(type(number) is not int or number < 0 for number in numbers):
            raise ValueError("a tensor's shape or place is damaged")
        last = view.first + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
        if math.prod(view.shape) and last >= view.storage.items:
            raise ValueError(f"{name} runs past its data")
    return views


class _WeightsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        stand_ins: dict[str, object] = {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda *arguments: View(*arguments[:4]),
            "torch._utils._rebuild_parameter": lambda view, *_: view,
        }
        if not (found := stand_ins.get(f"{module}.{name}")):
            raise ForeignObjectError(f"it holds a Python object, {f'{module}.{name}'[:100]!r}")
        return found

    def persistent_load(self, identity: Any) -> Storage:
        _, dtype, key, _, items, *_ = identity
        if dtype not in ITEM_BYTES:
            raise pickle.UnpicklingError
        return Storage(str(key), dtype, items)
