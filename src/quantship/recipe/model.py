"""A recipe's keys. Each is documented where it is declared, and in docs/recipes.md."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from quantship.frozen import Frozen
from quantship.recipe.benchmark import BenchmarkSettings
from quantship.recipe.fields import (
    LocalPath,
    NamesOrPaths,
    Private,
    Strings,
    TargetNames,
    VariantNames,
    beside_the_recipe,
    lower,
    switch_word,
    upper,
)
from quantship.recipe.gate import GateSettings
from quantship.recipe.modelopt import ModelOptSettings
from quantship.recipe.publish import PublishSettings
from quantship.recipe.serve import ServeSettings
from quantship.recipe.tuning import RepairSettings, TuningSettings
from quantship.recipe.vllm import VllmSettings
from quantship.variant.names import canonical_name, is_tuned

DATASET_PREFIX = "hf://datasets/"


class SourceSettings(Frozen):
    allow_code: bool = False
    """Lets the converter and the tokenizer run the checkpoint's own Python files."""
    code_from: NamesOrPaths = ()
    """Patterns that narrow allow_code to some repos and folders. Any other source or draft that has code is refused."""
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
    scored: Annotated[Literal["all", "second-half"], BeforeValidator(lower)] = "all"
    """Of each chunk. llama-perplexity, and so any fork, scores the second half, and reads twice as much text."""


class GgufSettings(Frozen):
    imatrix: Annotated[Literal["compute", "none"] | LocalPath, Field(union_mode="left_to_right")] = "compute"
    """Compute the importance matrix, go without, or use this file."""
    output_type: Annotated[Literal["Q4_K", "Q5_K", "Q6_K", "Q8_0", "F16", "BF16"], BeforeValidator(upper)] | None = None
    """The type of the output tensor in every quant, in place of llama.cpp's choice."""
    split_above_gb: Annotated[float, Field(ge=0.001)] = 45
    projector: bool = True
    """Whether a vision model gets its projector file."""

    @field_validator("imatrix", mode="before")
    @classmethod
    def _yaml_words(cls, value: object) -> object:
        return switch_word(value, "compute")


class LlamaCppSettings(Frozen):
    """The pinned llama.cpp, unless `path` or `git` is given."""

    path: LocalPath | None = None
    """Your own checkout. It is read, never written to."""
    git: Annotated[str, Private] | None = None
    revision: str | None = None
    """A branch, a tag or a commit of `git`."""
    cmake_args: Strings = ()
    packages: NamesOrPaths = ()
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
        return str(beside_the_recipe(Path(url), info)) if url and ":" not in url else url

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.path and self.git:
            raise ValueError("give either path or git, not both")
        if bool(self.git) != bool(self.revision):
            raise ValueError("git and revision go together")
        return self


class ResourceSettings(Frozen):
    side_by_side: PositiveInt | None = None
    """The most variants that are worked on at once. Left out, what the cores, the GPUs and the memory allow."""
    low_disk: bool = False
    """Uploads each variant as soon as it has passed, and deletes it here. It takes --publish."""
    check_disk: bool = True
    """Whether a release is refused where its plan needs more disk than is free."""


class Recipe(Frozen):
    version: Literal[1] = 1
    variants: Annotated[VariantNames, Field(min_length=1)] | None = None
    """Left out, the default recipe's."""
    targets: TargetNames = ()
    """The machines that the release is meant for. Lint and the service cover all; a local run, its own."""
    source: SourceSettings = SourceSettings()
    calibration: Calibration = Calibration()
    evaluation: Evaluation = Evaluation()
    gguf: GgufSettings = GgufSettings()
    modelopt: ModelOptSettings = ModelOptSettings()
    tuning: TuningSettings = TuningSettings()
    repair: RepairSettings = RepairSettings()
    gate: GateSettings = GateSettings()
    benchmark: BenchmarkSettings = BenchmarkSettings()
    llama_cpp: LlamaCppSettings = LlamaCppSettings()
    vllm: VllmSettings = VllmSettings()
    serve: ServeSettings = ServeSettings()
    publish: PublishSettings = PublishSettings()
    resources: ResourceSettings = ResourceSettings()

    @model_validator(mode="before")
    @classmethod
    def _empty_sections_are_defaults(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}

    @property
    def may_tune(self) -> bool:
        return bool(self.repair.tries) or any(is_tuned(canonical_name(name)) for name in self.variants or ())

    def public(self) -> dict[str, Any]:
        """The recipe without local folders and credentials."""
        return self.model_dump(mode="json", context={"public": True})
