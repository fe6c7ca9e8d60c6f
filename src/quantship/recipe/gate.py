"""The recipe's `gate` section."""

from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from quantship.errors import did_you_mean
from quantship.frozen import Frozen
from quantship.recipe.fields import LocalPath, Names, TargetNames, as_list, lower, split_names, switch_word, upper

Depth = Literal["static", "quick", "standard", "soak"]
Thinking = Literal["disabled", "requested", "forced"]
Ratio = Annotated[float, Field(ge=1)]

FILE_CHECKS = ("file", "hyperparameters", "special_tokens", "tokenizer", "chat_template", "bits", "imatrix", "weights")
FIDELITY_CHECKS = ("source", "fidelity", "ladder", "regression")
BEHAVIOUR_CHECKS = ("answers", "known_answers", "long_prompts", "long_answers", "sessions", "tools", "thinking")
_CHECKS = (*FILE_CHECKS, "load", *FIDELITY_CHECKS, *BEHAVIOUR_CHECKS, "rates", "vllm")


def _known_checks(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if name not in _CHECKS:
            hint = did_you_mean(name, _CHECKS)
            raise ValueError(f"there is no check {name}. {hint}The checks are: {', '.join(_CHECKS)}")
    return names


class Limits(Frozen):
    """Each limit that is left out follows the file's bits per weight."""

    max_kld: PositiveFloat | None = None
    max_kld_p99: PositiveFloat | None = None
    min_top_token_agreement: Annotated[float, Field(ge=0, le=1)] | None = None
    max_perplexity_ratio: Ratio | None = None


class Regression(Frozen):
    """As multiples of the previous release's figures."""

    max_source_perplexity_ratio: Ratio = 1.1
    max_kld_ratio: Ratio | None = None
    max_perplexity_ratio: Ratio | None = None


class GateSettings(Frozen):
    depth: Annotated[Depth, BeforeValidator(lower)] = "standard"
    probes: Annotated[Names, Field(min_length=1)] | None = None
    """Of those that ship. Left out, all."""
    probe_files: Annotated[tuple[LocalPath, ...], BeforeValidator(as_list)] = ()
    answer_tokens: PositiveInt = 128
    reasoning_tokens: PositiveInt = 4096
    """Reasoning that is still open after so many tokens never closes."""
    seed: NonNegativeInt = 0
    """Another gives other draws."""
    thinking: Annotated[tuple[Thinking, ...], BeforeValidator(split_names), Field(min_length=1)] = get_args(Thinking)
    reference: Annotated[Literal["BF16", "Q8_0"], BeforeValidator(upper)] = "BF16"
    """What llama.cpp serves in the source's place."""
    transformers: bool = True
    """Whether the reference is held against the source in transformers."""
    limits: Limits = Limits()
    limits_by_variant: dict[str, Limits] = Field(default_factory=dict)
    """These win over `limits`, key by key."""
    previous: Annotated[Literal["auto", "none"] | LocalPath, Field(union_mode="left_to_right")] = "auto"
    """A release folder, or the model's latest passing release in this home."""
    regression: Regression = Regression()
    required_checks: Annotated[Names, AfterValidator(_known_checks)] = ()
    required_targets: TargetNames = ()

    @field_validator("previous", mode="before")
    @classmethod
    def _yaml_words(cls, value: object) -> object:
        return switch_word(value, "auto")

    def reaches(self, depth: Depth) -> bool:
        order = get_args(Depth)
        return order.index(self.depth) >= order.index(depth)
