"""The manifest's records of how a variant was tuned or repaired."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from quantship.api.findings import Finding
from quantship.core.models import Frozen


class ScoredFile(Frozen):
    """A file that was scored on the evaluation text."""

    size_bytes: int
    bits_per_weight: float
    kld: float
    kld_error: float


class Method(Frozen):
    sensitivity: Literal["estimated", "measured"]
    """`estimated` for each tensor from gradients, or `measured` in the engine for each kind of tensor."""
    rounded_share: float
    """The share of the quantized weights that were rounded with error compensation."""
    notes: tuple[str, ...] = ()


class UnlikeScores(Frozen):
    """The KL divergences of the tuned and the stock file, on text unlike the calibration text."""

    tuned_kld: float
    stock_kld: float

    @property
    def ratio(self) -> float | None:
        """The tuned file's KL divergence over the stock file's, or None if the stock file's is 0."""
        return self.tuned_kld / self.stock_kld if self.stock_kld else None


class Tuning(Frozen):
    """A tuned file and the stock file of similar size that it was compared with. The better one is released."""

    shipped: Literal["tuned", "stock"]
    tuned: ScoredFile
    stock: ScoredFile
    stock_type: str
    unlike: UnlikeScores | None = Field(default=None, exclude_if=lambda scores: scores is None)
    """None in a manifest that has only the figures on the evaluation text."""
    method: Method
    search: tuple[ScoredFile, ...] = ()
    """Every file that was tried in the search for the smallest one within a KL divergence goal."""


class RepairTry(Frozen):
    """One attempt to repair a variant. A variant's first record is of the rejected original."""

    status: Literal["passed", "rejected", "error"]
    size_bytes: int | None
    kld: float | None
    raised: dict[str, str]
    """The tensors or layers that were given more bits than in the original, with their new types."""
    errors: tuple[Finding, ...]
    method: Method | None = None


def format_layout(layout: Mapping[str, str]) -> str:
    """Write the tensors' types as llama-quantize's --tensor-type-file reads them."""
    return "".join(f"^{name}$={type_name.lower()}\n" for name, type_name in layout.items())
