"""The fidelity limits: from the recipe, from a control of the same model, or else from a table by bits per weight."""

import functools
import itertools
import math
from collections.abc import Iterator

import yaml

from quantship.api.findings import Fidelity, Finding
from quantship.core.files import CONFIGS
from quantship.core.text_files import read_text
from quantship.recipe.gate import GateSettings, Limits
from quantship.recipe.variants import remove_tuning

CONTROL_FACTOR = 2
EXPECTED_KLD = "expected_kld"
"""The name of the metric that gives the control's KL divergence."""
_LEAST_LIMIT = 0.0005  # about what other batch sizes or kernels change
# A KV cache may double a file's KL divergence, but add no more than this much and this share of it.
_CACHE_ALLOWANCE, _CACHE_SHARE = 0.05, 0.25
_DEEP_FACTOR, _DEEP_ALLOWANCE = 3, 0.05
# How the other figures usually grow with the KL divergence: the 99th percentile in proportion, and the share of changed
# top tokens with its square root. Two roundings of one model also differ in log perplexity, by chance.
_P99_PER_KLD, _P99_MARGIN = 10, 1.5
_FLIPS_PER_ROOT_KLD, _FLIPS_MARGIN = 0.6, 1.15
_PERPLEXITY_PER_ROOT_KLD = 0.5


def compute_limits(
    variant: str, layer_bits_per_weight: float, settings: GateSettings, control: Fidelity | None = None
) -> Limits:
    """Derive a file's limits from its control, or else from its bits per weight. The recipe's own take precedence."""
    if control:
        return _surround(control, max(CONTROL_FACTOR * control.kld, _LEAST_LIMIT), variant, settings)
    return Limits(**look_up_limits(layer_bits_per_weight) | read_recipe_limits(variant, settings))


def compute_cache_limits(variant: str, file: Fidelity, settings: GateSettings, eight_bit_kld: float = 0) -> Limits:
    """Derive the limits for a file with a quantized KV cache from its figures without one.

    `eight_bit_kld` is the KL divergence that an 8-bit cache causes in the baseline. A sound profile has that too.
    """
    doubled = max(CONTROL_FACTOR * file.kld, _LEAST_LIMIT)
    allowed = min(doubled, (1 + _CACHE_SHARE) * file.kld + _CACHE_ALLOWANCE) + CONTROL_FACTOR * eight_bit_kld
    # A recipe's limit, or a tuning goal, is for the file's own score. Here it can only allow more.
    limits, own = derive_limits(file, allowed), _surround(file, allowed, variant, settings).model_dump()
    return Limits(**{name: (min if name.startswith("min") else max)(limits[name], own[name]) for name in limits})


def compute_deep_limit(variant: str, short_kld: float, settings: GateSettings) -> float:
    """Return the limit for the KL divergence deep in a long context, from that on the evaluation text's chunks."""
    return max(_DEEP_FACTOR * short_kld + _DEEP_ALLOWANCE, read_recipe_limits(variant, settings).get("max_kld", 0))


def _surround(control: Fidelity, max_kld: float, variant: str, settings: GateSettings) -> Limits:
    own = read_recipe_limits(variant, settings)
    # The other limits follow a looser max_kld in the recipe, or they would reject what it allows.
    return Limits(**derive_limits(control, max(max_kld, own.get("max_kld", 0))) | own)


def derive_limits(control: Fidelity, max_kld: float) -> dict[str, float]:
    """Return the four limits for a file that is like `control`, but may have a KL divergence of `max_kld`.

    None goes beyond the table's widest row: a control that is itself ruined excuses nothing.
    """
    more, widest = max(0, max_kld - control.kld), look_up_limits(0)
    p99 = _P99_MARGIN * (control.kld_p99 + more * max(_P99_PER_KLD, control.kld_p99 / max(control.kld, _LEAST_LIMIT)))
    flips = _FLIPS_MARGIN * math.hypot(1 - control.top_token_agreement, _FLIPS_PER_ROOT_KLD * math.sqrt(more))
    flips += 3 * math.sqrt(flips / control.positions)
    perplexity = max(1, control.perplexity_ratio) * math.exp(min(more + _PERPLEXITY_PER_ROOT_KLD * max_kld**0.5, 9))
    ceilings = {"max_kld": max_kld, "max_kld_p99": p99, "max_perplexity_ratio": perplexity}
    limits = {name: min(value, widest[name]) for name, value in ceilings.items()}
    limits["min_top_token_agreement"] = max(1 - flips, widest["min_top_token_agreement"])
    return {name: round(value, 5) for name, value in limits.items()}


def read_recipe_limits(variant: str, settings: GateSettings) -> dict[str, float]:
    own = (settings.limits_by_variant.get(name, Limits()) for name in (remove_tuning(variant), variant))
    return {name: value for each in (settings.limits, *own) for name, value in each if value is not None}


@functools.cache
def _load_table() -> dict[float, dict[str, float]]:
    return dict(yaml.safe_load(read_text(CONFIGS / "limits.yaml")))


def look_up_limits(bits: float) -> dict[str, float]:
    table = _load_table()
    bits = min(max(bits, min(table)), max(table))
    low, high = next(pair for pair in itertools.pairwise(sorted(table)) if bits <= pair[1])
    share = (bits - low) / (high - low)
    # Interpolate geometrically, since each extra bit divides the error by a constant factor.
    return {name: round(value ** (1 - share) * table[high][name] ** share, 4) for name, value in table[low].items()}


def judge_fidelity(fidelity: Fidelity, limits: Limits) -> Iterator[Finding]:
    ceilings = (
        ("kld", "The mean KL divergence", fidelity.kld, limits.max_kld),
        ("kld_p99", "The 99th percentile of the KL divergence", fidelity.kld_p99, limits.max_kld_p99),
        ("perplexity_ratio", "The perplexity ratio", fidelity.perplexity_ratio, limits.max_perplexity_ratio),
    )
    for check, subject, value, limit in ceilings:
        if limit is not None and value > limit:
            yield Finding(check=check, severity="error", message=f"{subject} is {value:.4g}; the limit is {limit:.4g}.")
    agreement, floor = fidelity.top_token_agreement, limits.min_top_token_agreement
    if floor is not None and agreement < floor:
        message = (
            f"The top token agrees with the baseline's at {agreement:.1%} of the positions; the limit is {floor:.1%}."
        )
        yield Finding(check="top_token_agreement", severity="error", message=message)
