"""The recipe's `modelopt` section. Each key is documented here, and in docs/nvfp4.md."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, StringConstraints, field_validator, model_validator

from quantship.frozen import Frozen
from quantship.recipe.fields import NamesOrPaths, as_list, upper

Preset = Literal["all", "mlp", "experts", "mamba-moe-conservative", "mamba-moe-aggressive"]
Method = Literal["max", "mse", "four-over-six", "local-hessian", "awq-clip"]


def _word(value: object) -> object:
    return value.lower().replace("_", "-").removesuffix("-only") if isinstance(value, str) else value


class ModelOptSettings(Frozen):
    scheme: Annotated[Literal["W4A4", "W4A16"], BeforeValidator(upper)] = "W4A4"
    """Whether NVFP4 covers the activations too, or the weights alone. FP8 is always W8A8."""
    layers: Annotated[Literal["auto", Preset], BeforeValidator(_word)] = "auto"
    """Which linear layers are quantized. `auto` chooses from the architecture."""
    method: Annotated[Method, BeforeValidator(_word)] = "max"
    """How NVFP4's weight scales are chosen. All but `max` need a GPU. FP8 always takes `max`."""
    exclude: Annotated[
        tuple[Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)], ...], BeforeValidator(as_list)
    ] = ()
    """Layers that stay as they are: patterns over the dotted parts of the source's tensor names."""
    kv_cache: Annotated[Literal["none", "fp8"], BeforeValidator(_word)] = "none"
    """`fp8` calibrates and declares the scales of an FP8 KV cache."""
    max_calibration_tokens: Annotated[int, Field(ge=1024)] = 262_144
    """How far calibration goes on, past calibration.tokens, while an expert has seen no token."""
    allow_unreached_experts: bool = False
    """Makes experts that saw no token a warning instead of a rejection."""
    packages: NamesOrPaths = ()
    """pip requirements installed over the lock, for a model that needs other versions."""

    @field_validator("kv_cache", mode="before")
    @classmethod
    def _yaml_words(cls, value: object) -> object:
        return "none" if value is None or value is False else value

    @field_validator("method", mode="before")
    @classmethod
    def _servable_awq(cls, value: object) -> object:
        if _word(value) in ("awq", "awq-lite", "awq-full"):
            raise ValueError(
                "AWQ's channel scaling gives an NVFP4_AWQ checkpoint, which vLLM cannot load; use awq-clip"
            )
        return value

    @model_validator(mode="after")
    def _something_is_left(self) -> Self:
        if any(not pattern.strip("*.") for pattern in self.exclude):
            raise ValueError("exclude names every layer; narrow the pattern, or leave NVFP4 and FP8 out of variants")
        return self
