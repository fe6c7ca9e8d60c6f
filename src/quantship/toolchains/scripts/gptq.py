"""Error-compensating rounding, after GPTQ: each column's error is made up for in the columns that are still open.

Whole groups go in the order of their importance, so that a group's scale can be chosen when its turn comes. Every
candidate scale is carried through the group, compensation included, and each row keeps its best. Rows make up for
each other too, as in YAQA, a slab at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from quantship.toolchains.scripts import block_formats
else:
    import block_formats

Tensor = Any
_GROUPS = (32, 16)
# A Hessian fits its own text too well, the more so the fewer tokens it has for each column. This much of its median
# is added to its diagonal; the figures are those that did best on other text.
_DAMPING, _DAMPING_PER_COLUMN_PER_TOKEN = 0.2, 5
_RIDGES = (0.003, 0.03, 0.3)
_ROW_TURNS, _LEAST_ROWS = 6, 96


@dataclass(frozen=True)
class Factor:
    """One diagonal block of a Hessian, as rounding needs it."""

    order: Tensor
    """The block's columns, as they take their turns."""
    feedback: Tensor
    """[turn, turn], upper triangular: what an error takes from each later column."""
    costs: Tensor
    """Of a squared error at each turn, once the later columns have made up for it."""


@dataclass(frozen=True)
class RowFactor:
    """The same for rows, which take their turns in slabs."""

    order: Tensor
    feedback: Tensor
    """[turn, turn]: what a row's distance from its source adds to each row of a later slab."""
    slab: int


@dataclass(frozen=True)
class Factors:
    columns: list[Factor]
    rows: list[RowFactor]
    """Of all rows, or of none."""

    def save(self, path: Path) -> None:
        def stored(factor: Factor | RowFactor) -> dict[str, Any]:
            return vars(factor) | {"feedback": block_formats.as_half(factor.feedback).half()}

        torch.save([[stored(factor) for factor in side] for side in (self.columns, self.rows)], path)

    @classmethod
    def load(cls, path: Path, device: Any) -> "Factors":
        columns, rows = torch.load(path, device)
        for fields in (*columns, *rows):
            fields["feedback"] = fields["feedback"].float()
        return cls([Factor(**fields) for fields in columns], [RowFactor(**fields) for fields in rows])


def factorize(hessian: Tensor, tokens: int) -> Factor:
    order = _order(hessian.diagonal())
    upper = _upper_root(hessian, order, tokens)
    pivots, identity = upper.diagonal(), torch.eye(len(order), device=hessian.device)
    feedback = torch.linalg.solve_triangular(upper / pivots, identity, upper=True, unitriangular=True)
    return Factor(order, feedback, pivots.square())


def factorize_rows(hessian: Tensor, rows: Tensor, tokens: int) -> tuple[RowFactor, float]:
    """`rows` are the numbers of the Hessian's own. Gives also the share of the damage that remains."""
    order = hessian.diagonal().argsort(descending=True, stable=True)
    upper, slab = _upper_root(hessian, order, tokens), max(_LEAST_ROWS, -(-len(order) // _ROW_TURNS))
    whole, left = upper.square().sum(), 0
    for start in range(0, len(order), slab):
        turns = slice(start, start + slab)
        left += (own := upper[turns, turns].clone()).square().sum()
        upper[:, turns] = torch.linalg.solve_triangular(own, upper[:, turns], upper=True, left=False)
    return RowFactor(rows[order], upper, slab), float(left / whole)


def _upper_root(hessian: Tensor, order: Tensor, tokens: int) -> Tensor:
    """U with UU' the damped Hessian in that order."""
    backwards = order.flip(0)
    hessian = hessian[backwards][:, backwards]
    diagonal = hessian.diagonal()
    damping = _DAMPING + _DAMPING_PER_COLUMN_PER_TOKEN * len(order) / tokens
    diagonal += damping * torch.maximum(diagonal.median(), 1e-4 * diagonal.mean()) + 1e-30
    # With a unit diagonal, float32 is precise enough. The ridge is for the noise of products in 16 bits.
    size = diagonal.sqrt()
    hessian.div_(size).div_(size[:, None])
    for ridge in _RIDGES:
        diagonal.fill_(1 + ridge)
        lower, has_failed = torch.linalg.cholesky_ex(hessian)
        if not has_failed:
            return (size[:, None] * lower).flip(0, 1)
    raise ValueError("a Hessian is not positive definite")


def _order(importance: Tensor) -> Tensor:
    """The most important first, with the groups of every format kept together."""
    order = importance.argsort(descending=True, stable=True)
    for group in reversed(_GROUPS):
        leaders = importance.reshape(-1, group).amax(1).argsort(descending=True, stable=True).argsort()
        order = order[leaders[order // group].argsort(stable=True)]
    return order


def round_slabs(
    kind: block_formats.Format, rows: Tensor, factor: RowFactor, columns: list[Factor]
) -> Iterator[tuple[Tensor, block_formats.Rounded]]:
    """`rows` are in the factor's order, and are overwritten. Gives each slab with the numbers of its rows."""
    for start in range(0, len(rows), factor.slab):
        turns = slice(start, start + factor.slab)
        rounded = round_rows(kind, rows[turns].addmm(factor.feedback[:start, turns].T, rows[:start]), columns)[0]
        rows[turns] -= rounded.weights().T
        yield factor.order[turns], rounded


def round_rows(kind: block_formats.Format, rows: Tensor, factors: list[Factor]) -> tuple[block_formats.Rounded, Tensor]:
    """Gives also each row's squared error, as the Hessian weighs it."""
    weights = rows.T.contiguous()
    scale_units, offset_units = kind.units(weights)
    levels, scales, offsets = torch.empty_like(weights), torch.empty_like(scale_units), torch.empty_like(scale_units)
    losses, first = torch.zeros_like(weights[0]), 0
    trial = _Trial(kind, weights)
    for factor in factors:
        columns = factor.order + first
        errors = weights[columns]  # a group holds its weights until its turn
        for start, group in zip(
            range(0, len(columns), kind.group), (columns[:: kind.group] // kind.group).tolist(), strict=True
        ):
            turns = slice(start, start + kind.group)
            wanted = errors[turns].addmm_(factor.feedback[:start, turns].T, errors[:start], alpha=-1)
            units = scale_units[group], offset_units[group]
            best = trial.best(wanted, *units, factor.costs[turns, None], factor.feedback[turns, turns])
            levels[columns[turns]], errors[turns], scales[group], offsets[group] = best
        losses += factor.costs @ errors.square_()
        first += len(columns)
    return block_formats.Rounded(levels, scales, offsets, scale_units, offset_units), losses


def plain_losses(kind: block_formats.Format, rows: Tensor, importance: Tensor) -> Tensor:
    """Of each row without compensation, which is about how llama-quantize rounds. `importance` has their shape."""

    def by_group(values: Tensor) -> Tensor:
        return values.T.reshape(-1, kind.group, len(rows)).transpose(0, 1).reshape(kind.group, -1)

    weights, costs = by_group(rows), by_group(importance)
    scale_units, offset_units = (unit.flatten() for unit in kind.units(rows.T.contiguous()))
    errors = _Trial(kind, weights).best(weights, scale_units, offset_units, costs, feedback=None)[1]
    return (costs * errors.square()).sum(0).reshape(-1, len(rows)).sum(0)


class _Trial:
    """Rounds one group of every row with each candidate. Its buffers and their views serve all groups."""

    def __init__(self, kind: block_formats.Format, like: Tensor) -> None:
        self.kind = kind
        self.errors = like.new_empty(kind.group, block_formats.CANDIDATES, like.shape[-1])
        self.levels = torch.empty_like(self.errors)
        flat = self.errors.flatten(1)
        self.columns = [(flat[turn], self.levels[turn].flatten(), flat[:turn].T) for turn in range(kind.group)]

    def best(
        self, weights: Tensor, scale_unit: Tensor, offset_unit: Tensor, costs: Tensor, feedback: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The levels, the errors, the scale and the offset."""
        scales, offsets = self.kind.candidates(weights, scale_unit, offset_unit)
        steps = (scales * scale_unit).flatten()
        inverses = block_formats.reciprocal(steps)
        torch.add(weights[:, None], offsets * offset_unit, out=self.errors)
        shares = None if feedback is None else feedback.T.contiguous()
        for turn, (error, level, earlier) in enumerate(self.columns):
            if shares is not None and turn:
                error.addmv_(earlier, shares[turn, :turn], alpha=-1)
            self.kind.to_nearest_level(torch.mul(error, inverses, out=level))
            error.addcmul_(level, steps, value=-1)
        chosen = self.errors.square().mul_(costs[:, None]).sum(0).min(0, keepdim=True).indices
        each = chosen.expand(len(weights), 1, -1)
        levels, errors = (values.gather(1, each)[:, 0] for values in (self.levels, self.errors))
        return levels, errors, scales.gather(0, chosen)[0], offsets.gather(0, chosen)[0]
