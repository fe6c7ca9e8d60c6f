"""The keys of vLLM's recipe format. Parts that hold no flag of ours to check are taken as they are."""

import datetime
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from quantship.errors import did_you_mean
from quantship.profile.vllm_hardware import STRATEGIES


def _known_strategy(name: str) -> str:
    if name not in STRATEGIES:
        hint = did_you_mean(name, STRATEGIES)
        raise ValueError(f"there is no strategy {name}. {hint}The strategies are: {', '.join(STRATEGIES)}")
    return name


def _date(value: object) -> object:
    if not isinstance(value, datetime.date) and not re.fullmatch(r"\d{4}-\d\d-\d\d", str(value)):
        raise ValueError("write the date as YYYY-MM-DD")
    return value


def _repo(name: str) -> str:
    if not re.fullmatch(r"[^/\s]+/[^/\s]+", name):
        raise ValueError("write it as owner/name")
    return name


def _scalar(value: object) -> object:
    if not isinstance(value, str | int | float):
        raise ValueError("a variable's value is text, a number or a truth value")
    return value


def _has_default(variants: dict[str, Any]) -> dict[str, Any]:
    if "default" not in variants:
        raise ValueError("one variant must be named default")
    return variants


Strategy = Annotated[str, AfterValidator(_known_strategy)]
Date = Annotated[Any, AfterValidator(_date)]
Repo = Annotated[str, AfterValidator(_repo)]
Words = Annotated[list[str], Field(default_factory=list)]
Env = Annotated[dict[str, Annotated[Any, AfterValidator(_scalar)]], Field(default_factory=dict)]
Support = Annotated[dict[str, Literal["verified", "supported", "unsupported"]], Field(default_factory=dict)]
Unchecked = Annotated[Any, Field(default=None)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class Meta(Section):
    title: str
    provider: str
    description: str
    date_updated: Date
    tasks: Annotated[list[str], Field(min_length=1)]
    hardware: Support
    date_added: Date = None
    slug: Unchecked
    difficulty: Unchecked
    performance_headline: Unchecked
    related_recipes: Unchecked
    default_hardware: Unchecked
    default_variant: Unchecked
    platforms: Unchecked


class Model(Section):
    model_id: Repo
    architecture: Literal["dense", "moe"]
    parameter_count: str
    active_parameters: str = ""
    context_length: Annotated[int, Field(ge=0)] = 0
    min_vllm_version: str = ""
    nightly_required: bool = False
    base_args: Words
    base_env: Env
    default_frontend: Unchecked
    docker_image: Unchecked
    docker_source: Unchecked
    install: Unchecked
    flashinfer_autotune: Unchecked
    smg_grpc: Unchecked
    supports_dcp: Unchecked

    @model_validator(mode="before")
    @classmethod
    def _without_frontends(cls, data: Any) -> Any:
        """`NAME_frontend: unsupported` may stand for any frontend."""
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value != "unsupported" or "_frontend" not in str(key)}


class Flags(Section):
    args: Words
    env: Env


class Mode(Flags):
    label: str = ""
    description: str = ""
    variants: Words
    hardware: Support
    hardware_overrides: dict[str, Flags] = {}


class Feature(Flags):
    description: str
    label: str = ""
    strategies: list[Strategy] = []
    hardware: Support
    hardware_overrides: dict[str, Flags] = {}
    default_mode: str = ""
    modes: dict[str, Mode] = {}
    companion: Unchecked


class ExtraFlags(Section):
    extra_args: Words
    extra_env: Env


class RecipeHardware(ExtraFlags):
    install_note: Unchecked
    frontend: Unchecked


class VariantHardware(ExtraFlags):
    vram_minimum_gb: Unchecked
    docker_image: Unchecked
    docker_serve_command: Unchecked
    install: Unchecked


class Variant(ExtraFlags):
    precision: str
    vram_minimum_gb: Annotated[float, Field(ge=0)]
    description: str = ""
    label: str = ""
    model_id: Repo | None = None
    min_vllm_version: str = ""
    nightly_required: bool = False
    supported_hardware: Words
    precision_hardware: dict[Literal["brand", "generation"], str] = {}
    default_modes: dict[str, str] = {}
    hardware_overrides: dict[str, VariantHardware] = {}
    docker_image: Unchecked
    tp: Unchecked


class Role(Section):
    vllm_args: Words
    env: Env
    hardware_overrides: dict[str, ExtraFlags] = {}
    nodes: Unchecked
    parallelism: Unchecked
    parallel_flag: Unchecked
    tp: Unchecked


class StrategyOverride(ExtraFlags):
    vllm_args: Words
    env: Env
    hardware_overrides: dict[str, ExtraFlags] = {}
    prefill: Role | None = None
    decode: Role | None = None
    router: Unchecked
    pool_modes: Unchecked
    tp: Unchecked


class Dependency(Section):
    command: str
    optional: bool = False
    note: Unchecked
    brand: Unchecked
    install_modes: Unchecked


class VllmRecipe(Section):
    meta: Meta
    model: Model
    variants: Annotated[dict[str, Variant], AfterValidator(_has_default)]
    compatible_strategies: list[Strategy]
    guide: str
    default_strategy: Strategy | None = None
    dependencies: list[Dependency] = []
    features: dict[str, Feature] = {}
    opt_in_features: Words
    hardware_opt_in_features: dict[str, list[str]] = {}
    hardware_overrides: dict[str, RecipeHardware] = {}
    strategy_hardware: dict[Strategy, dict[str, Literal["supported", "unsupported"]]] = {}
    strategy_overrides: dict[Strategy, StrategyOverride] = {}
    advanced_options: Unchecked
    decode_context_parallel: Unchecked
    hardware_notes: Unchecked
    kv_cache_strategy_hardware: Unchecked
    kv_offload_support: Unchecked
    notes: Unchecked
    omni: Unchecked
    presets: Unchecked
    strategy_min_gpus: Unchecked
    troubleshooting: Unchecked
