"""Compares a variant with the model's other quantized sizes.

A control shares the quantizer and the kernels with its file, so it cannot show a fault in those. Another type can.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from quantship.api.artifact import Artifact
from quantship.api.fidelity import FileAccess
from quantship.api.findings import Fidelity, Finding, GateReport, not_run
from quantship.api.stages import Baseline
from quantship.core.store import Store
from quantship.core.units import format_bytes
from quantship.recipe.gate import GateSettings
from quantship.stages.fidelity.limits import EXPECTED_KLD, look_up_limits, read_recipe_limits

# The KL divergences of healthy quants of the same size differ by up to about 2.5 times.
_MARGIN = 4
# Each extra bit divides the KL divergence by about 4. Both factors leave a margin around that.
_GAIN_PER_BIT, _LOSS_PER_BIT = 2, 5
_NOISE = 0.005
# Neighbouring positions are not independent, so the standard error understates the noise.
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class ScoredQuant:
    """A variant's size and fidelity, from which the KL divergence at other sizes is predicted."""

    variant: str
    size_bytes: int
    layer_bits_per_weight: float
    fidelity: Fidelity
    is_stock: bool = True
    """A tuned or repaired file may beat others, but sets no limit for them."""

    def limit_at(self, bits: float) -> float:
        """Return the KL divergence limit for a file of `bits` bits per weight, extrapolated from this variant's."""
        more = bits - self.layer_bits_per_weight
        return float(_MARGIN * self.fidelity.kld * (_GAIN_PER_BIT if more > 0 else _LOSS_PER_BIT) ** -more + _NOISE)


def compare_sizes(
    store: Store,
    report: GateReport,
    file: Artifact,
    others: Sequence[ScoredQuant],
    baseline: Baseline,
    settings: GateSettings,
    *,
    needs_another: bool = False,
) -> GateReport:
    """Flag a file that a smaller one beats, and reject one that is far worse than any other predicts for its size.

    A stock quant is made for the comparison with `needs_another`, or if the file exceeds the table.
    """
    server, reference, fidelity = baseline.server, baseline.reference, report.file_fidelity or report.fidelity
    assert isinstance(server, FileAccess) and reference and fidelity and report.limits and report.limits.max_kld
    limits, max_kld, contents = report.limits, report.limits.max_kld, server.read_contents(file)
    bits, kld = contents.layer_bits_per_weight, fidelity.kld
    report = report.adding(_flag_if_beaten(file, fidelity, others))
    if "max_kld" in read_recipe_limits(file.variant, settings):
        reason = "The recipe sets max_kld, so the other quantizations set no limit for the KL divergence."
        return report.adding(not_run(["ladder"], reason))
    stock = [other for other in others if other.is_stock]
    is_own_control = any(metric.name == EXPECTED_KLD and metric.value == kld for metric in report.metrics)
    # Files of one release share its importance matrix, so they cannot vouch for each other beyond the table.
    table_limit = look_up_limits(bits)["max_kld"]
    if (needs_another or kld > table_limit) and (made := server.measure_stock_quant(store, reference, file.variant)):
        stock.append(ScoredQuant(made.name, made.size_bytes, made.layer_bits_per_weight, made.fidelity))
    elif kld > table_limit and is_own_control:
        message = (
            f"The mean KL divergence is {kld:.4g}; the table's limit for {bits:.2f} bits per weight is "
            f"{table_limit:.4g}. No stock quantization could be made to show whether the model is just sensitive."
        )
        return report.adding([Finding(check="ladder", severity="error", message=message, blame="quantization")])
    if not stock:
        return report.adding(not_run(["ladder"], "No other quantization of the model was scored to compare with."))
    strictest = min(stock, key=lambda other: other.limit_at(bits))
    limit = strictest.limit_at(bits)
    # Some damage does not shrink with more bits: that of the output tensor, or of any rounding in a sensitive model.
    # The other file has that damage too, which bounds it: for a Q8_0, the floor is the file itself.
    if kld > limit and (floor := server.measure_floor(store, reference, contents, with_layers=True)):
        limit += min(floor.kld, strictest.fidelity.kld)
    if kld <= limit:
        return report
    message = (
        f"The mean KL divergence is {kld:.4g} at {bits:.2f} bits per weight. It is {strictest.fidelity.kld:.4g} at "
        f"{strictest.layer_bits_per_weight:.2f} bits for {strictest.variant}, "
        f"so the limit for this file's size is {limit:.4g}."
    )
    finding = Finding(check="ladder", severity="error", message=message, blame="quantization")
    return report.adding([finding], limits=limits.model_copy(update={"max_kld": min(max_kld, round(limit, 4))}))


def _flag_if_beaten(file: Artifact, own: Fidelity, others: Sequence[ScoredQuant]) -> Iterator[Finding]:
    def beats(other: ScoredQuant) -> bool:
        noise = _STANDARD_ERRORS * math.hypot(own.kld_error, other.fidelity.kld_error)
        return other.size_bytes <= file.size_bytes and other.fidelity.kld + noise < own.kld

    if best := min(filter(beats, others), key=lambda other: other.fidelity.kld, default=None):
        message = (
            f"{best.variant} is closer to the baseline, and no larger: a KL divergence of {best.fidelity.kld:.4g} at "
            f"{format_bytes(best.size_bytes)}, against this file's {own.kld:.4g} at {format_bytes(file.size_bytes)}."
        )
        yield Finding(check="ladder", severity="warning", message=message)
