"""Reads a PEFT adapter's config, and refuses the methods and settings that the merge does not reproduce."""

import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from quantship.core.errors import InputError
from quantship.source.source import ADAPTER_CONFIG, Source

MERGE_IT_YOURSELF = "Merge it with peft's merge_and_unload, save the result with save_pretrained, and give that folder."
# These affect only training, or choose modules, which the tensors' names show anyway.
_HARMLESS_KEYS = frozenset(
    {
        *("auto_mapping", "bias", "exclude_modules", "inference_mode", "layers_pattern", "layers_to_transform"),
        *("lora_bias", "lora_dropout", "megatron_core", "merge_weights", "peft_type", "peft_version"),
        *("qalora_group_size", "runtime_config", "target_modules", "task_type", "init_lora_weights"),
        *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
        *("modules_to_tie", "target_modules_to_tie", "lora_dtype", "lorap_emb_lr", "lorap_lr_ratio"),
    }
)
# The other initializations, such as PiSSA and LoftQ, also change the base model's weights.
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_CANNOT_BE_MERGED = ("PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING", "ADAPTION_PROMPT", "MULTITASK_PROMPT_TUNING", "CPT")


def _require_regex(pattern: str) -> str:
    try:
        _compile(pattern)
    except re.error as error:
        raise ValueError(f"this is not a regular expression: {error}") from error
    return pattern


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})$")


_Pattern = Annotated[str, AfterValidator(_require_regex)]
_Alpha = Annotated[float, Field(allow_inf_nan=False)]


class LoraConfig(BaseModel, frozen=True):
    """The keys of adapter_config.json that the merge depends on, with peft's defaults."""

    base_model_name_or_path: Annotated[str, AfterValidator(str.strip)] = ""
    revision: str = ""
    r: PositiveInt = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[_Pattern, PositiveInt] = {}
    alpha_pattern: dict[_Pattern, _Alpha] = {}
    fan_in_fan_out: bool = False
    modules_to_save: tuple[str, ...] = ()
    target_parameters: tuple[str, ...] = ()
    trainable_token_indices: tuple[NonNegativeInt, ...] | dict[str, tuple[NonNegativeInt, ...]] = ()
    ensure_weight_tying: bool = False

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Mapping[str, Any]) -> dict[str, Any]:
        # peft has no default for a null in the scale, and a guess would silently change the merged weights.
        return {key: value for key, value in data.items() if value is not None or key in ("r", "lora_alpha")}

    @classmethod
    def read(cls, adapter: Source) -> Self:
        data = adapter.read_json(ADAPTER_CONFIG)
        _require_plain_lora(adapter.origin, data)
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{first['loc'][0]} in {ADAPTER_CONFIG} of {adapter.origin} is invalid: {first['msg']}."
            raise InputError(cause, "Use the file that peft saved with the adapter's weights.") from error

    @cached_property
    def _patterns(self) -> dict[str, re.Pattern[str]]:
        return {pattern: _compile(pattern) for pattern in (*self.rank_pattern, *self.alpha_pattern)}

    def rank_of(self, module: str) -> int:
        return next((rank for key, rank in self.rank_pattern.items() if self._matches(key, module)), self.r)

    def scale_of(self, module: str) -> float:
        alphas = (alpha for key, alpha in self.alpha_pattern.items() if self._matches(key, module))
        rank = self.rank_of(module)
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def _matches(self, pattern: str, module: str) -> bool:
        return pattern == module or bool(self._patterns[pattern].match(module))

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.target_parameters)

    def saves_module(self, module: str) -> bool:
        return module.endswith(self.modules_to_save)

    def token_indices_of(self, module: str) -> tuple[int, ...]:
        indices = self.trainable_token_indices
        if isinstance(indices, tuple):
            return indices
        return next((tokens for name, tokens in indices.items() if module.endswith(name)), ())


def _require_plain_lora(origin: str, data: Mapping[str, Any]) -> None:
    method = str(data.get("peft_type") or "LORA").strip().upper()[:50]
    if not re.fullmatch(r"[A-Z0-9_]+", method):
        raise InputError(
            f"peft_type in {ADAPTER_CONFIG} of {origin} is {method!r}, which is not the name of a PEFT method.",
            'For a LoRA adapter, set it to "LORA".',
        )
    if method in _CANNOT_BE_MERGED or data.get("alora_invocation_tokens"):
        name = "an activated LoRA (aLoRA)" if method == "LORA" else f"a {method} adapter"
        raise InputError(
            f"{origin} is {name}, which works at inference time and cannot be merged into weights.",
            "Release its base model, or train a plain LoRA.",
        )
    if method != "LORA":
        raise InputError(f"{origin} has the peft_type {method}, and only LoRA adapters are merged.", MERGE_IT_YOURSELF)
    init = data.get("init_lora_weights")
    if init is not None and str(init).lower() not in _PLAIN_INITS:
        raise InputError(
            f"{origin} was trained with init_lora_weights={str(init)[:50]}, which also changes the base model's "
            "weights. Merging the adapter into the original weights would give another model.",
            MERGE_IT_YOURSELF,
        )
    known = _HARMLESS_KEYS | LoraConfig.model_fields.keys()
    if unknown := [key[:50] for key, value in data.items() if value and key not in known]:
        raise InputError(
            f"{ADAPTER_CONFIG} of {origin} sets {', '.join(unknown[:5])}, which quantship's merge does not implement.",
            f"{MERGE_IT_YOURSELF} If the setting does not affect the merged weights, remove it instead.",
        )
