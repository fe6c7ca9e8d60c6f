"""The recipe's `vllm` section: which vLLM serves, and when."""

import re
import shlex
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, model_validator

from quantship.frozen import Frozen
from quantship.recipe.fields import NameOrPath, TargetName, lower, no_secret

VERSION_PATTERN = r"^\d+\.\d+(\.\d+)*((a|b|rc)\d+)?(\.(post|dev)\d+)*$"


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _sets_no_secret(words: tuple[str, ...]) -> tuple[str, ...]:
    for name in re.findall(r"(\w+)=", " ".join(words)):
        no_secret(name)
    return words


def _yaml_words(value: object) -> object:
    return {True: "always", False: "never"}[value] if isinstance(value, bool) else lower(value)


class VllmOrigin(Frozen):
    """The locked release, unless one of these is given."""

    version: Annotated[str, Field(pattern=VERSION_PATTERN)] | None = None
    """Another release, which gets a toolchain of its own."""
    command: Annotated[tuple[NameOrPath, ...], BeforeValidator(_words), AfterValidator(_sets_no_secret)] = ()
    """Your own `vllm`. `serve` and its arguments are added to it."""
    image: str | None = None
    """A container image that has `vllm` on its path."""

    @property
    def is_own(self) -> bool:
        return bool(self.command or self.image)

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(map(bool, (self.version, self.command, self.image))) > 1:
            raise ValueError("give only one of version, command and image")
        return self


class VllmSettings(VllmOrigin):
    use: Annotated[Literal["auto", "always", "never"], BeforeValidator(_yaml_words)] = "auto"
    """`auto` uses vLLM where there is a GPU, or a command or image of your own."""
    baseline: Annotated[Literal["auto", "always", "never"], BeforeValidator(_yaml_words)] = "auto"
    """Whether vLLM serves the source too. `auto` does where its weights fit the GPUs."""
    by_target: dict[TargetName, VllmOrigin] = Field(default_factory=dict)
    container_runtime: NameOrPath = "docker"
    timeout_s: PositiveFloat = 1800
    """How long the server may take to start, and to answer one request."""
    waiver: Annotated[str, Field(min_length=1)] | None = None
    """Why a checkpoint may be public without a pass in vLLM. It goes into the manifest."""

    def origin_for(self, target: str | None) -> VllmOrigin:
        own = VllmOrigin.model_construct(version=self.version, command=self.command, image=self.image)
        return self.by_target.get(target or "", own)
