"""A recipe's keys. Each is documented where it is declared, and in docs/recipes.md."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializationInfo,
    ValidationInfo,
    WrapSerializer,
    field_validator,
    model_validator,
)

from quantship.frozen import Frozen
from quantship.process import without_credentials

DATASET_PREFIX = "hf://datasets/"
# The folders of a path that stands alone, or inside an option such as -DX=/a/b or -I/a/b.
_FOLDERS = re.compile(r"(?:^|(?<=[\s=;])|(?<=-[IL]))(?:file:|~)?/[^=;]*/(?=[^/])")


def _beside_the_recipe(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return (folder / path.expanduser()).absolute()


def _hide_when_public(value: object, _handler: object, info: SerializationInfo) -> str:
    if not (info.context or {}).get("public"):
        return str(value)
    if isinstance(value, Path):
        return value.name
    return _FOLDERS.sub("", without_credentials(str(value)))


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _upper(value: object) -> object:
    return value.upper() if isinstance(value, str) else value


def _split_names(value: object) -> object:
    names = _as_list(value)
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        return [part for name in names for part in name.replace(",", " ").split()]
    return value


_Private = WrapSerializer(_hide_when_public, when_used="json")
LocalPath = Annotated[Path, AfterValidator(_beside_the_recipe), _Private]
Strings = Annotated[tuple[Annotated[str, _Private], ...], BeforeValidator(_as_list)]


class SourceSettings(Frozen):
    allow_code: bool = False
    """Lets the converter and the tokenizer run the checkpoint's own Python files."""
    extra_files: Strings = ()
    """Patterns of further files that the converter needs."""


class TextSettings(Frozen):
    """Text from the built-in corpus, unless `file` or `dataset` is given."""

    file: LocalPath | None = None
    """Plain text, JSONL or Parquet."""
    dataset: str | None = None
    """A Hub data set: `owner/name`, with an optional `@revision` and `/folder-or-pattern`."""
    column: str | None = None
    """The field that holds the text or the messages, where its name is not a usual one."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.file and self.dataset:
            raise ValueError("give either file or dataset, not both")
        return self


class Calibration(TextSettings):
    tokens: Annotated[int, Field(ge=1024)] = 16_384


class Evaluation(TextSettings):
    positions: Annotated[int, Field(ge=256)] = 4_000
    """How many next-token predictions are compared with the reference."""


class GgufSettings(Frozen):
    imatrix: Annotated[Literal["compute", "none"] | LocalPath, Field(union_mode="left_to_right")] = "compute"
    """Compute the importance matrix, go without, or use this file."""
    output_type: Annotated[Literal["Q4_K", "Q5_K", "Q6_K", "Q8_0", "F16", "BF16"], BeforeValidator(_upper)] | None = (
        None
    )
    """The type of the output tensor in every quant, in place of llama.cpp's choice."""
    split_above_gb: Annotated[float, Field(ge=0.001)] = 45
    projector: bool = True
    """Whether a vision model gets its projector file."""

    @field_validator("imatrix", mode="before")
    @classmethod
    def _yaml_words(cls, value: object) -> object:
        if value is None or isinstance(value, bool):
            return "compute" if value else "none"
        return value.lower() if isinstance(value, str) and value.lower() in ("compute", "none") else value


class Limits(Frozen):
    """Each limit that is left out follows the file's bits per weight."""

    max_kld: PositiveFloat | None = None
    max_kld_p99: PositiveFloat | None = None
    min_top_token_agreement: Annotated[float, Field(ge=0, le=1)] | None = None
    max_perplexity_ratio: Annotated[float, Field(ge=1)] | None = None


class GateSettings(Frozen):
    limits: Limits = Limits()
    limits_by_variant: dict[str, Limits] = Field(default_factory=dict)
    """These win over `limits`, key by key."""


class BenchmarkSettings(Frozen):
    prompt_tokens: Annotated[int, Field(ge=8)] = 512
    output_tokens: Annotated[int, Field(ge=8)] = 128
    repeats: Annotated[int, Field(ge=2)] = 3
    """Timed requests, after one to warm up."""


class LlamaCppSettings(Frozen):
    """The pinned llama.cpp, unless `path` or `git` is given."""

    path: LocalPath | None = None
    """Your own checkout. It is read, never written to."""
    git: Annotated[str, _Private] | None = None
    revision: str | None = None
    """A branch, a tag or a commit of `git`."""
    cmake_args: Strings = ()
    packages: Strings = ()
    """pip requirements installed over the lock, for a converter that needs other versions."""
    threads: PositiveInt | None = None
    gpu_layers: NonNegativeInt | None = None
    timeout_s: PositiveFloat = 1800
    """How long the server may take to load a model, and to answer one request."""

    @property
    def is_fork(self) -> bool:
        return bool(self.path or self.git)

    @field_validator("git")
    @classmethod
    def _local_repository(cls, url: str | None, info: ValidationInfo) -> str | None:
        return str(_beside_the_recipe(Path(url), info)) if url and ":" not in url else url

    @field_validator("packages")
    @classmethod
    def _local_packages(cls, names: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        return tuple(
            str(_beside_the_recipe(Path(name), info)) if name.startswith((".", "~")) else name for name in names
        )

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.path and self.git:
            raise ValueError("give either path or git, not both")
        if bool(self.git) != bool(self.revision):
            raise ValueError("git and revision go together")
        return self


class Recipe(Frozen):
    version: Literal[1] = 1
    variants: Annotated[tuple[str, ...], BeforeValidator(_split_names), Field(min_length=1)] | None = None
    """Left out, the default recipe's."""
    source: SourceSettings = SourceSettings()
    calibration: Calibration = Calibration()
    evaluation: Evaluation = Evaluation()
    gguf: GgufSettings = GgufSettings()
    gate: GateSettings = GateSettings()
    benchmark: BenchmarkSettings = BenchmarkSettings()
    llama_cpp: LlamaCppSettings = LlamaCppSettings()

    @model_validator(mode="before")
    @classmethod
    def _empty_sections_are_defaults(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}

    def public(self) -> dict[str, Any]:
        """The recipe without local folders and credentials."""
        return self.model_dump(mode="json", context={"public": True})
