"""GPTQ-style rounding: each column's error is compensated in the columns that are not yet rounded.

Whole groups are rounded in order of importance, so a group's scale can be chosen when the group is reached. Every
candidate scale is tried on the group, with compensation, and then refitted to its levels. Each row keeps its best one.

A batch of matrices, such as a layer's experts, is rounded at once, each with its own Hessian.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

Tensor = Any
_GROUPS = (32, 16)
# A Hessian overfits its calibration text, more so with fewer tokens per column. This share of the diagonal's median is
# added to the diagonal; the values did best on held-out text.
_DAMPING, _DAMPING_PER_COLUMN_PER_TOKEN = 0.2, 5
_RIDGES = (0.003, 0.03, 0.3)


class Grid(Protocol):
    """A number format, in which a weight is `scale * scale_unit * level - offset * offset_unit`."""

    @property
    def group(self) -> int:
        """How many weights share a scale."""

    @property
    def has_offset(self) -> bool: ...

    @property
    def has_fine_scales(self) -> bool:
        """Whether a scale can be stored precisely enough to gain from a least-squares fit."""

    def units(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return each group's scale unit and offset unit, as [groups, rows]. `weights` is [columns, rows]."""

    def candidates(self, weights: Tensor, scale_unit: Tensor, offset_unit: Tensor) -> tuple[Tensor, Tensor]:
        """Return scales and offsets to try, as [batch, candidates, rows]. `weights` is [group, batch, 1, rows]."""

    def stored(self, values: Tensor, unit: Tensor) -> Tensor:
        """Return the nearest scales or offsets that the format can store, in their unit."""

    def to_nearest_level(self, values: Tensor) -> None:
        """Round `values` to the nearest level, in place."""


@dataclass(frozen=True)
class Factor:
    """The factorization of one diagonal block of a batch of Hessians. Each field starts with the batch's axis."""

    order: Tensor
    """The block's columns, in the order in which they are rounded."""
    feedback: Tensor
    """Upper triangular, in rounding order: how much of a column's error is subtracted from each later column."""
    costs: Tensor
    """The cost of a unit squared error in each column, after compensation."""


@dataclass(frozen=True)
class Rounded:
    levels: Tensor
    """Of shape [columns, rows], with the rows of a batch's matrices in turn. The other fields are [groups, rows]."""
    scales: Tensor
    offsets: Tensor
    scale_units: Tensor
    offset_units: Tensor

    def decode(self) -> Tensor:
        """Return the weights that the levels and scales stand for, as [rows, columns]."""
        levels = self.levels.unflatten(0, (len(self.scales), -1))
        steps, offsets = self.scales * self.scale_units, self.offsets * self.offset_units
        return (levels * steps[:, None] - offsets[:, None]).flatten(0, 1).T


def reciprocal(values: Tensor) -> Tensor:
    """Return 1 / values, with 0 where a value is 0."""
    return values.reciprocal().nan_to_num_(posinf=0, neginf=0)


def factorize(hessians: Tensor, tokens: int, caution: float = 1) -> Factor:
    """`hessians` are [batch, columns, columns]. A higher `caution` damps more, which keeps weights nearer their own."""
    order = _order_columns(hessians.diagonal(dim1=1, dim2=2))
    damping = caution * (_DAMPING + _DAMPING_PER_COLUMN_PER_TOKEN * order.shape[1] / max(1, tokens))
    upper = _upper_root(hessians, order, damping)
    pivots, identity = upper.diagonal(dim1=1, dim2=2), torch.eye(order.shape[1], device=order.device)
    feedback = torch.linalg.solve_triangular(upper / pivots[:, None], identity, upper=True, unitriangular=True)
    return Factor(order, feedback, pivots.square())


def _upper_root(hessians: Tensor, order: Tensor, damping: float) -> Tensor:
    """Return the upper triangular U for which U @ U.T is the damped Hessian, permuted to `order`."""
    backwards = order.flip(1)
    hessians = hessians.take_along_dim(backwards[:, :, None], 1).take_along_dim(backwards[:, None], 2)
    diagonal = hessians.diagonal(dim1=1, dim2=2)
    diagonal += damping * torch.maximum(diagonal.median(1).values, 1e-4 * diagonal.mean(1))[:, None] + 1e-30
    # With a unit diagonal, float32 is precise enough. The ridge is for the noise of products in 16 bits.
    size = diagonal.sqrt()
    hessians.div_(size[:, None]).div_(size[:, :, None])
    for ridge in _RIDGES:
        diagonal.fill_(1 + ridge)
        lower, has_failed = torch.linalg.cholesky_ex(hessians)
        if not has_failed.any():
            return (size[:, :, None] * lower).flip(1, 2)
    raise ArithmeticError("the Hessian is not positive definite")


def _order_columns(importance: Tensor) -> Tensor:
    """Order the columns by descending importance, keeping each quantization group together."""
    order = importance.argsort(descending=True, stable=True)
    for group in (group for group in reversed(_GROUPS) if not importance.shape[1] % group):
        leaders = importance.unflatten(1, (-1, group)).amax(2).argsort(descending=True, stable=True).argsort()
        order = order.gather(1, leaders.gather(1, order // group).argsort(stable=True))
    return order


def round_rows(kind: Grid, rows: Tensor, factors: list[Factor]) -> Rounded:
    """`rows` are [batch, rows, columns]."""
    weights = rows.permute(2, 0, 1).contiguous()
    scale_units, offset_units = (each.unflatten(1, weights.shape[1:]) for each in kind.units(weights.flatten(1)))
    levels, scales, offsets = torch.empty_like(weights), torch.empty_like(scale_units), torch.empty_like(scale_units)
    search, first, batch = _ScaleSearch(kind), 0, torch.arange(len(rows), device=rows.device)[:, None]
    for factor in factors:
        columns = (factor.order + first, batch)
        groups = (columns[0][:, :: kind.group] // kind.group, batch)
        errors = weights[columns]  # a group's entries are its weights until it is rounded
        units, chosen = (scale_units[groups], offset_units[groups]), []
        for number, start in enumerate(range(0, errors.shape[1], kind.group)):
            turns = slice(start, start + kind.group)
            wanted = errors[:, turns].baddbmm(factor.feedback[:, :start, turns].mT, errors[:, :start], alpha=-1)
            costs, feedback = factor.costs[:, turns, None], factor.feedback[:, turns, turns]
            scale_unit, offset_unit = (unit[:, number, None] for unit in units)
            errors[:, turns], *best = search.best(wanted, scale_unit, offset_unit, costs, feedback)
            chosen.append(best)
        levels[columns], scales[groups], offsets[groups] = (torch.cat(parts, 1) for parts in zip(*chosen, strict=True))
        first += errors.shape[1]
    return Rounded(*(each.flatten(1) for each in (levels, scales, offsets, scale_units, offset_units)))


def plain_losses(kind: Grid, rows: Tensor, importance: Tensor) -> Tensor:
    """Return each row's loss without compensation, much as llama-quantize rounds. `importance` is shaped as `rows`."""

    def by_group(values: Tensor) -> Tensor:
        return values.T.reshape(-1, kind.group, len(rows)).transpose(0, 1).reshape(1, kind.group, -1)

    weights, costs = by_group(rows), by_group(importance)
    scale_units, offset_units = (unit.reshape(1, 1, -1) for unit in kind.units(rows.T.contiguous()))
    errors = _ScaleSearch(kind).best(weights, scale_units, offset_units, costs, feedback=None)[0]
    return (costs * errors.square()).sum(1).reshape(-1, len(rows)).sum(0)


class _ScaleSearch:
    """Rounds one group of every row with each candidate scale. The buffers are reused for all groups."""

    def __init__(self, kind: Grid) -> None:
        self.kind = kind
        self.columns: list[tuple[Tensor, Tensor, Tensor]] = []

    def _allocate(self, scales: Tensor) -> None:
        self.errors = scales.new_empty(len(scales), self.kind.group, *scales.shape[1:])
        self.levels = torch.empty_like(self.errors)
        errors, levels = self.errors.flatten(2), self.levels.flatten(2)
        self.columns = [(errors[:, at, None], levels[:, at, None], errors[:, :at]) for at in range(self.kind.group)]

    def best(
        self, weights: Tensor, scale_unit: Tensor, offset_unit: Tensor, costs: Tensor, feedback: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the best candidate's errors, levels, scale and offset. `weights` are [batch, group, rows]."""
        scales, offsets = self.kind.candidates(weights.transpose(0, 1)[:, :, None], scale_unit, offset_unit)
        if not self.columns:
            self._allocate(scales)
        steps = (scales * scale_unit).flatten(1)[:, None]
        inverses = reciprocal(steps)
        torch.add(weights[:, :, None], (offsets * offset_unit)[:, None], out=self.errors)
        shares = None if feedback is None else feedback.mT.contiguous()
        for turn, (error, level, earlier) in enumerate(self.columns):
            if shares is not None and turn:
                error.baddbmm_(shares[:, turn, None, :turn], earlier, alpha=-1)
            self.kind.to_nearest_level(torch.mul(error, inverses, out=level))
            error.addcmul_(level, steps, value=-1)
        costs = costs / costs.amax(1, keepdim=True).clamp(min=1e-30)
        losses = _total(costs, self.errors.square())
        if not self.kind.has_fine_scales:
            chosen = losses.min(1, keepdim=True).indices
            errors, levels, scales, offsets = _select(chosen, self.errors, self.levels, scales, offsets)
            return errors, levels, scales, offsets
        # Derivatives of the errors: a unit of scale subtracts `by_scale`, and a unit of offset adds `by_offset`.
        by_scale, by_offset = self.levels, torch.ones_like(costs)
        if shares is not None:
            identity = torch.eye(self.kind.group, device=shares.device)
            spread = torch.linalg.solve_triangular(shares, identity, upper=False, unitriangular=True)
            by_scale, by_offset = (spread @ self.levels.flatten(2)).view_as(self.levels), spread.sum(2, keepdim=True)
        units = scale_unit, offset_unit
        more_scale, more_offset, changes = self._fit(costs, by_scale, by_offset, scales, offsets, *units)
        chosen = (losses + changes).min(1, keepdim=True).indices
        errors, levels, by_scale = _select(chosen, self.errors, self.levels, by_scale)
        scales, offsets, more_scale, more_offset = _select(chosen, scales, offsets, more_scale, more_offset)
        errors.addcmul_(by_scale, more_scale * scale_unit, value=-1).addcmul_(by_offset, more_offset * offset_unit)
        return errors, levels, scales + more_scale, offsets + more_offset

    def _fit(
        self,
        costs: Tensor,
        by_scale: Tensor,
        by_offset: Tensor,
        scales: Tensor,
        offsets: Tensor,
        scale_unit: Tensor,
        offset_unit: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each candidate's storable least-squares corrections to its scale and offset, and its loss's change."""

        def step(stored: Tensor, unit: Tensor, wanted: Tensor) -> Tensor:
            return self.kind.stored(stored * unit + wanted.nan_to_num_(0, 0, 0), unit) - stored

        es, ss = _total(costs, self.errors * by_scale), _total(costs, by_scale.square())
        if self.kind.has_offset:
            weights = costs * by_offset
            eo, so = _total(weights, self.errors), _total(weights, by_scale)
            oo = (weights * by_offset).sum(1, keepdim=True)
            more_scale = step(scales, scale_unit, (es * oo - eo * so) / (ss * oo - so * so))
            scale = more_scale * scale_unit
            more_offset = step(offsets, offset_unit, (scale * so - eo) / oo)
            offset = more_offset * offset_unit
            changes = scale * (scale * ss - 2 * es) + offset * (offset * oo + 2 * (eo - scale * so))
        else:
            more_scale, more_offset = step(scales, scale_unit, es / ss), torch.zeros_like(scales)
            changes = (scale := more_scale * scale_unit) * (scale * ss - 2 * es)
        is_better = changes < 0
        return more_scale * is_better, more_offset * is_better, changes * is_better


def _total(weights: Tensor, values: Tensor) -> Tensor:
    """Sum [batch, group, candidates, rows] over the group, with weights of [batch, group, 1 or rows]."""
    if weights.shape[2] > 1:
        return (weights[:, :, None] * values).sum(1)
    return (weights.mT @ values.flatten(2)).view(len(values), *values.shape[2:])


def _select(chosen: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Take the chosen candidate from tensors of [batch, candidates, rows] or [batch, group, candidates, rows]."""
    return [
        each.gather(1, chosen)
        if each.dim() == 3
        else each.gather(2, chosen[:, None].expand(-1, each.shape[1], -1, -1)).squeeze(2)
        for each in tensors
    ]
