"""Locates the source model, on disk or on the Hub, and lists the files to use, without reading any weights."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from quantship.core import progress
from quantship.core.errors import InputError, UnknownRepoError, UnreachableError, did_you_mean
from quantship.core.files import home_folder
from quantship.core.text_files import decode, parse_json_object, require_size
from quantship.recipe.model import SourceSettings
from quantship.source.card import SourceCard, add_licences
from quantship.source.files import (
    format_names,
    is_code,
    local_sizes,
    match_names,
    mtp_files,
    support_files,
    weight_files,
)
from quantship.source.gguf import CARD, model_of, part_names, read_config
from quantship.source.hub import (
    GGUF,
    Address,
    HubRepo,
    cached_repo,
    find_local_copies,
    find_snapshot,
    open_repo,
    parse_address,
)
from quantship.source.names import is_generic, is_step, name_local_source, sort_by_number, without_step

if TYPE_CHECKING:
    from quantship.source.lora.adapter import Merge

T = TypeVar("T")
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MAX_LISTED_CHECKPOINTS = 30
_MAX_CONFIG_BYTES = 16 << 20
_SOURCE_FORMS = "Give a checkpoint's folder, a BF16 GGUF, or a Hub repo as owner/name."
_GIVE_FULL_CHECKPOINT = "Give a full checkpoint, as transformers' save_pretrained writes it."
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_ACTIVE_EXPERT_COUNTS = ("num_experts_per_tok", "experts_per_token", "moe_topk", "moe_top_k", "top_k_experts")
_MAMBA_KEYS = ("ssm_state_size", "mamba_d_state", "mamba_num_heads", "mamba_n_heads")


@dataclass(frozen=True)
class Mend:
    """A fix that is certain. Tools get a mended copy, and the user's files are never changed."""

    description: str
    """A sentence for the terminal and the manifest, so it holds no local path."""
    files: Mapping[str, bytes | None] = field(default_factory=dict, repr=False)
    """The new content of configs and tokenizer files. None leaves a file out."""
    tensors: Mapping[str, str | None] = field(default_factory=dict, repr=False)
    """The new names of tensors. None leaves a tensor out."""


@dataclass(frozen=True)
class Source:
    name: str
    location: HubRepo | Path
    files: Mapping[str, int]
    """The size in bytes of each needed file, by name."""
    weights: tuple[str, ...]
    config: Mapping[str, Any]
    export_only: tuple[str, ...] = ()
    """Files that are copied into NVFP4 and FP8 exports, but not used for GGUFs."""
    card: SourceCard = field(default_factory=SourceCard)
    inherited: Mapping[str, Path] = field(default_factory=dict)
    """For a local source, the paths of the model card and licence files that come from a parent folder."""
    watched_folder: str | None = None
    """The watched folder that contains this checkpoint. All its checkpoints count as revisions of one model."""
    base: "Source | None" = None
    """The model that this one was fine-tuned from, if the recipe or an adapter names it."""
    mends: tuple[Mend, ...] = ()
    """`files`, `config`, `open` and `read_entries` all show the source as it is after these."""
    merge: "Merge | None" = field(default=None, repr=False)
    """Set if an adapter is merged, which comes before the mends. The source then shows the merged model."""
    original: "Source | None" = field(default=None, repr=False)

    @property
    def as_given(self) -> "Source":
        """The source before any mend. Its files are the ones that are downloaded, hashed and recorded."""
        if not self.original:
            return self
        return replace(self.original, name=self.name, watched_folder=self.watched_folder, base=self.base)

    @property
    def is_adapter(self) -> bool:
        """Whether the given files are only an adapter, so that the model also depends on the files of `base`."""
        return (self.original or self).weights in [(name,) for name in ADAPTER_WEIGHTS]

    @property
    def mended_files(self) -> dict[str, bytes | None]:
        return {name: content for mend in self.mends for name, content in mend.files.items()}

    def with_merged_bases(self) -> list["Source"]:
        """List the sources whose files make up the model: this one, the base of an adapter, and so on."""
        return [self, *(self.base.with_merged_bases() if self.base and self.is_adapter else ())]

    def with_mend(self, mend: Mend) -> "Source":
        sizes = {
            **self.files,
            **{name: None if content is None else len(content) for name, content in mend.files.items()},
        }
        files = {name: size for name, size in sorted(sizes.items()) if size is not None}
        mended = replace(self, files=files, mends=(*self.mends, mend), original=self.original or self)
        return replace(mended, config=mended.read_json(CONFIG)) if CONFIG in mend.files else mended

    def rename_tensors(self, tensors: Mapping[str, T]) -> dict[str, T]:
        renamed = dict(tensors)
        for mend in self.mends:
            renamed = {new: value for name, value in renamed.items() if (new := mend.tensors.get(name, name))}
        return renamed

    def local_path(self, name: str) -> Path:
        assert isinstance(self.location, Path)
        return self.inherited.get(name) or self.location / name

    @property
    def is_local(self) -> bool:
        return isinstance(self.location, Path)

    @property
    def is_gguf(self) -> bool:
        return any(name.endswith(GGUF) for name in self.weights[:1])

    @property
    def is_pickled(self) -> bool:
        return not self.is_gguf and not all(name.endswith(".safetensors") for name in self.weights)

    @property
    def weight_sizes(self) -> dict[str, int]:
        return {name: self.files[name] for name in self.weights}

    @property
    def weight_bytes(self) -> int:
        return sum(self.weight_sizes.values())

    @property
    def file(self) -> str:
        """The GGUF's file name, or "" for a checkpoint."""
        return self.weights[0] if self.is_gguf else ""

    @property
    def origin(self) -> str:
        """The source's path or Hub address, without a revision."""
        place = self.location
        if isinstance(place, Path):
            return str(place / self.file)
        return str(Address(place.id, None, f"{place.folder}/{self.file}".strip("/")))

    @property
    def pinned(self) -> str:
        """The source's path, or its Hub address with the commit."""
        return self.origin if isinstance(self.location, Path) else f"{self.origin}@{self.location.commit}"

    @property
    def text_config(self) -> Mapping[str, Any]:
        return {**self.config, **(self.config.get("text_config") or {})}

    @property
    def context_tokens(self) -> int | None:
        lengths = (self.text_config.get(key) for key in ("max_position_embeddings", "n_positions", "n_ctx"))
        return next((length for length in lengths if isinstance(length, int) and length > 0), None)

    @property
    def declares_bitsandbytes(self) -> bool:
        stated = self.text_config.get("quantization_config") or {}
        return stated.get("quant_method") == "bitsandbytes" or bool(stated.keys() & {"load_in_4bit", "load_in_8bit"})

    @property
    def has_vision(self) -> bool:
        return any(
            config.get(key)
            for config in (self.config, self.config.get("thinker_config") or {})
            for key in ("vision_config", "vision_encoder")
        )

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """Open one of the source's files. On the Hub, only the bytes that are read are downloaded."""
        place = self.location
        if (content := self.mended_files.get(name)) is not None:
            yield io.BytesIO(content)
            return
        if self.merge and name not in self.as_given.files:
            with self.merge.into.open(name) as file:
                yield file
            return
        try:
            opened = self.local_path(name).open("rb") if isinstance(place, Path) else place.open(name)
            with opened as file:
                yield file
        except (FileNotFoundError, PermissionError) as error:
            cause = f"Cannot read {name} of {self.origin}: {error.strerror}."
            raise InputError(cause, "Check that the file exists and that you may read it.") from error

    def read_json(self, name: str) -> dict[str, Any]:
        where = f"{name} of {self.origin}"
        require_size(where, self.files[name], _MAX_CONFIG_BYTES if name.endswith(CONFIG) else None)
        with self.open(name) as file:
            return parse_json_object(decode(file.read(), where), where)


class MissingShardsError(InputError):
    """Some weight shards are missing. `source` holds the other files, so that preflight can still check them."""

    source: Source


def resolve_source(text: str, settings: SourceSettings) -> Source:
    """Resolve a model that is used as it is, such as a draft model."""
    source = resolve_source_or_adapter(text, settings)
    if source.is_adapter:
        raise InputError(
            f"{source.origin} holds only an adapter, and a whole model is needed here.", _GIVE_FULL_CHECKPOINT
        )
    return source


def resolve_source_or_adapter(text: str, settings: SourceSettings) -> Source:
    """Resolve a folder, a GGUF or a Hub address to the files that a release needs."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if text and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return _local_source(Path(os.path.normpath(path.absolute())), settings)
    if os.path.isfile(path):  # noqa: PTH113
        if path.suffix != GGUF:
            raise InputError(
                f"{text} is a file, and not a GGUF.", "Give the checkpoint's folder, or a Hub repo as owner/name."
            )
        parent = Path(os.path.normpath(path.absolute())).parent
        sizes = {file.name: file.stat().st_size for file in parent.glob("*") if file.is_file()}
        return _gguf_source(parent, sizes, path.name)
    address, absent = parse_address(text), f"There is no {'file' if path.suffix == GGUF else 'folder'} {text}."
    if not address or (address.folder and os.path.isdir(path.parent)):  # noqa: PTH112
        raise InputError(absent, _SOURCE_FORMS)
    folder, _, file = address.folder.rpartition("/") if address.folder.endswith(GGUF) else (address.folder, "", "")
    try:
        return hub_source(open_repo(address.repo, address.revision).within(folder), settings, file)
    except UnknownRepoError as error:
        if not address.folder or "//" in text:
            raise
        raise InputError(f"{absent} {error.cause}", error.next_step) from error
    except UnreachableError as error:
        return _cached_source(replace(address, folder=folder), settings, file, error)


def is_hub_gguf(text: str) -> bool:
    address = parse_address(text)
    return bool(address and address.folder.endswith(GGUF)) and not Path(text).parent.is_dir()


def hub_source(repo: HubRepo, settings: SourceSettings, gguf: str = "") -> Source:
    name = "-".join(filter(None, (repo.id.rpartition("/")[2], *without_step(repo.folder).split("/"))))
    sizes = {name: file.size_bytes for name, file in repo.files.items()}
    return _gguf_source(repo, sizes, gguf) if gguf else _select_files(Source(name, repo, sizes, (), {}), settings)


def _gguf_source(location: HubRepo | Path, sizes: Mapping[str, int], name: str) -> Source:
    parts = part_names(name)
    files = {file: sizes[file] for file in parts if file in sizes}
    source = Source(model_of(Path(name)), location, files, tuple(parts), {})
    if missing := [part for part in parts if part not in sizes]:
        next_step = f"{did_you_mean(name, set(sizes) - set(parts))}Check the name, and that the file has all its parts."
        raise InputError(f"{replace(source, weights=()).origin} lacks {format_names(missing)}.", next_step)
    config = read_config(source.open, source.weight_sizes)
    source = replace(source, card=SourceCard(**config.pop(CARD)), config=config)
    return add_licences(source, replace(source, files=sizes))


def _cached_source(address: Address, settings: SourceSettings, gguf: str, error: UnreachableError) -> Source:
    for copy in find_local_copies(home_folder(), address):
        with suppress(InputError):  # huggingface_hub's cache may hold only some of the files
            source = hub_source(copy, settings, gguf)
            progress.note(f"The Hub cannot be reached, so the copy of {source.pinned} on this machine is used.")
            return source
    raise UnreachableError(f"{error.cause}\nThis machine has no complete copy of the repo.", error.next_step) from error


def _local_source(folder: Path, settings: SourceSettings) -> Source:
    folder = folder if (folder / CONFIG).exists() else find_snapshot(folder) or folder
    repo = cached_repo(folder) if folder.parent.name == "snapshots" else None
    name = repo.rpartition("/")[2] if repo else name_local_source(folder)
    return _select_files(Source(name, folder, local_sizes(folder), (), {}), settings)


def _select_files(whole: Source, settings: SourceSettings) -> Source:
    """Return a source with only the files that a release needs. `whole` lists every file in the folder."""
    sizes = whole.files
    weights, missing = weight_files(whole.origin, sizes, whole.read_json)
    adapter = _select_adapter(whole, settings, has_full_weights=bool(weights or missing))
    if set(adapter) & set(ADAPTER_WEIGHTS):
        weights, missing = adapter, None
    elif CONFIG not in sizes or not (weights or missing):
        raise _explain_missing_checkpoint(whole)
    config = whole.read_json(CONFIG) if CONFIG in sizes else {}
    for key in ("text_config", "thinker_config", "quantization_config"):
        if not isinstance(config.get(key) or {}, dict):
            raise InputError(f"{key} in {CONFIG} of {whole.origin} is not a JSON object.", f"Correct {CONFIG}.")
    common = {*weights, *adapter, *support_files(sizes, settings)}
    export_only = tuple(file for file in mtp_files(sizes) if file not in common)
    needed = {file: sizes[file] for file in sorted({*common, *export_only})}
    shards = tuple(file for file in weights if not file.endswith(".json"))
    source = replace(whole, files=needed, weights=shards, config=config, export_only=export_only)
    source = add_licences(source, whole)
    if settings.allow_code and settings.code_from:
        _require_trust(source, settings.code_from)
    if missing:
        error = MissingShardsError(f"{whole.origin} lacks {missing}.", "Finish the upload or the copy, and run again.")
        error.source = source
        raise error
    return source


def _select_adapter(whole: Source, settings: SourceSettings, *, has_full_weights: bool) -> list[str]:
    """Select an adapter's config and weights. Beside a peft wrapper that was saved whole, there is only the config."""
    if ADAPTER_CONFIG not in whole.files or (has_full_weights and settings.ignore_adapter):
        return []
    weights = [name for name in ADAPTER_WEIGHTS if name in whole.files][:1]
    if weights and has_full_weights and not settings.base:
        raise InputError(
            f"{whole.origin} holds both full weights and the adapter {weights[0]}, which may or may not be merged "
            "into them.",
            "To release the full weights as they are, set source.ignore_adapter to true in the recipe. To merge the "
            "adapter, pass the model that it was trained on as --base, which may be this same source.",
        )
    return [ADAPTER_CONFIG, *weights]


def _require_trust(source: Source, patterns: tuple[str, ...]) -> None:
    if match_names([source.origin], [os.path.normpath(pattern) for pattern in patterns]):
        return
    # A config's auto_map can refer to code in another repo, so it counts as custom code too.
    configs_with_code = (
        name for name in match_names(source.files, [f"*{CONFIG}"]) if source.read_json(name).get("auto_map")
    )
    if code := [*filter(is_code, source.files), *configs_with_code]:
        raise InputError(
            f"{source.origin} has custom code ({format_names(code)}), but is not listed in source.code_from.",
            "Review the code and add the source to source.code_from in the recipe, or turn source.allow_code off.",
        )


def _explain_missing_checkpoint(whole: Source) -> InputError:
    origin, names = whole.origin, whole.files
    inner = {name.rpartition("/")[0] for name in match_names(names, [f"*/{CONFIG}", f"*/{ADAPTER_CONFIG}"])}
    inner = {folder for folder in inner if match_names(names, [f"{folder}/*.safetensors", f"{folder}/*.bin"])}
    if folders := sort_by_number(inner):
        last = max(reversed(folders), key=lambda folder: not is_step(folder) and is_generic(folder))
        listed = ", ".join(["..."] * (len(folders) > _MAX_LISTED_CHECKPOINTS) + folders[-_MAX_LISTED_CHECKPOINTS:])
        cause = f"{origin} holds no model of its own, only the checkpoints {listed}."
        return InputError(cause, f"Give one of them, such as {origin}/{last}.")
    if match_names(names, ["adapters.safetensors"]):
        cause = f"{origin} is an MLX adapter, and only PEFT adapters are merged."
        return InputError(cause, "Merge it with `mlx_lm.fuse --dequantize`, and give the result.")
    if adapter := match_names(names, [ADAPTER_CONFIG, *ADAPTER_WEIGHTS]):
        lacking = ADAPTER_WEIGHTS[0] if ADAPTER_CONFIG in adapter else ADAPTER_CONFIG
        return InputError(f"{origin} has {adapter[0]}, but no {lacking}.", "Copy both files that peft saved.")
    next_step = _GIVE_FULL_CHECKPOINT
    if ggufs := [name for name in match_names(names, ["*.gguf", "*/*.gguf"]) if "mmproj" not in name.lower()]:
        largest = min(ggufs, key=lambda name: ("bf16" not in name.lower(), -names[name], name))
        next_step = f"Give the checkpoint, or an unquantized GGUF by its name, as in {origin}/{part_names(largest)[0]}."
    if CONFIG not in names:
        return InputError(f"{origin} has no {CONFIG}.", next_step)
    return InputError(f"{origin} holds no weights: no model*.safetensors and no pytorch_model*.bin.", next_step)


def is_moe(text_config: Mapping[str, Any]) -> bool:
    # For NemotronH, go by the layer types: transformers writes a default expert count even for a dense model.
    if pattern := text_config.get("hybrid_override_pattern"):
        return "E" in str(pattern)
    if text_config.get("model_type") == "nemotron_h" and (kinds := text_config.get("layers_block_type")):
        return "moe" in str(kinds)
    counts = (text_config.get(key) for key in _EXPERT_COUNTS)
    return any(count > 1 if isinstance(count, int) else bool(count) for count in counts)


def experts_per_layer(text_config: Mapping[str, Any]) -> int:
    if not is_moe(text_config):
        return 0
    values = (text_config.get(key) for key in _EXPERT_COUNTS)
    counts = (count for value in values for count in (value if isinstance(value, list) else [value]))
    return max((count for count in counts if isinstance(count, int)), default=0)


def experts_per_token(text_config: Mapping[str, Any]) -> int:
    return next((count for key in _ACTIVE_EXPERT_COUNTS if isinstance(count := text_config.get(key), int)), 0)


def has_mamba(text_config: Mapping[str, Any]) -> bool:
    return any(text_config.get(key) for key in _MAMBA_KEYS)
