"""What follows `tuned:` in a variant's name."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from quantship.errors import InputError, did_you_mean
from quantship.fit.gpus import Device, parse_gpus
from quantship.fit.layout import Layout, Load
from quantship.fit.split import MAX_GPUS, fits, memories_of
from quantship.units import parse_bytes
from quantship.variant.names import MODELOPT_VARIANTS, TUNED

_FORMS = "Write it as tuned:Q3_K_M, tuned:3.5GiB, tuned:4.5bpw, tuned:kld=0.05 or tuned:2xrtx-4090+16GiB@32768."
_NUMBER = r"(\d{0,9}\.?\d{1,9}(?:e-\d)?)"
_NO_QUANTS = ("F32", "F16", "BF16", *MODELOPT_VARIANTS)


@dataclass(frozen=True)
class Stock:
    name: str


@dataclass(frozen=True)
class Size:
    bytes: int


@dataclass(frozen=True)
class Bits:
    per_weight: float


@dataclass(frozen=True)
class Kld:
    limit: float


@dataclass(frozen=True)
class Fit:
    gpus: tuple[Device, ...]
    context_tokens: int

    def holds(self, layout: Layout, projector_bytes: int = 0) -> bool:
        load = Load(self.context_tokens)
        first, *others = memories_of(layout, load, self.gpus)
        return fits(layout, load, [first - projector_bytes, *others])


Goal = Stock | Size | Bits | Kld | Fit


def goal_of(variant: str, types: Collection[str] | None = None) -> Goal:
    """`variant` is a canonical name. `types` are llama.cpp's, where they are known."""
    text = variant.removeprefix(TUNED)
    if "@" in text:
        return _fit(variant, *text.rsplit("@", 1))
    if size := parse_bytes(text):
        return Size(size)
    if match := re.fullmatch(f"{_NUMBER}bpw", text):
        return Bits(float(match[1]))
    if (match := re.fullmatch(f"kld={_NUMBER}", text)) and float(match[1]):
        return Kld(float(match[1]))
    quants = [name for name in ([text] if types is None else types) if name not in _NO_QUANTS]
    if text in quants and re.fullmatch(r"[A-Z]\w+", text):
        return Stock(text)
    hint = did_you_mean(variant, [TUNED + name for name in quants if name != text]) if text[:1].isalpha() else ""
    raise InputError(f"{variant} names nothing to tune for.", f"{hint}{_FORMS}")


def _fit(variant: str, gpus: str, context: str) -> Fit:
    try:
        devices = tuple(parse_gpus(gpus))
    except InputError as error:
        raise InputError(error.cause.replace("--gpus", variant, 1), _FORMS) from error
    if not 0 < len(devices) <= MAX_GPUS:
        raise InputError(f"{variant} must name 1 to {MAX_GPUS} GPUs.", "For a CPU, give a size, as in tuned:3.5GiB.")
    if not re.fullmatch(r"[1-9]\d{0,8}", context):
        raise InputError(f"{variant} has no number of tokens after its @.", _FORMS)
    return Fit(devices, int(context))
