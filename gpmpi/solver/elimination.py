"""Solving the linearised equations point by point: A δ = -F becomes δ = δ₀ + Z w, with w free."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array, csr_array

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.compiled import jit
from gpmpi.errors import ConvergenceError
from gpmpi.parallel.collective import together
from gpmpi.solver.collocation import Collocation, Group, Linearisation

_RANK_TOLERANCE = 1e-10
_LOYALTY = 30.0  # How much better a new pivot must be, since a change of pivots costs a new preconditioner.


class NewtonFailure(ConvergenceError):
    """Gauss-Newton failed from this start, and might not from another."""


class BadStart(NewtonFailure):
    """The equations cannot be linearised about this iterate."""


@jit
def _reduce(rows: Floats, right: Floats, preference: Floats, local: int) -> Ints:
    """Gauss-Jordan elimination of each point's equations in turn, in place; return each one's pivot.

    An equation that depends on earlier ones gets the pivot -1, and keeps in ``right`` what it leaves unmet.
    Only the first ``local`` variables can be pivots.
    """
    points, equations, variables = rows.shape
    pivots = np.full((points, equations), -1)
    for p in range(points):
        for e in range(equations):
            size = 0.0
            for v in range(local):
                size = max(size, abs(rows[p, e, v]))
            if size > 0:
                right[p, e] /= size
                for v in range(variables):
                    rows[p, e, v] /= size
        for e in range(equations):
            pivot, best = -1, 0.0
            for v in range(local):
                if (
                    abs(rows[p, e, v]) > _RANK_TOLERANCE
                    and abs(rows[p, e, v]) * preference[p, v] > best
                ):
                    pivot, best = v, abs(rows[p, e, v]) * preference[p, v]
            if pivot < 0:
                continue
            pivots[p, e], lead = pivot, rows[p, e, pivot]
            right[p, e] /= lead
            for v in range(variables):
                rows[p, e, v] /= lead
            for other in range(equations):
                if other != e:
                    factor = rows[p, other, pivot]
                    right[p, other] -= factor * right[p, e]
                    for v in range(variables):
                        rows[p, other, v] -= factor * rows[p, e, v]
    return pivots


@dataclass(frozen=True)
class Elimination:
    """δ = particular + basis · w + border · (change of the constants) on this rank,
    where w stands for the ``free`` entries of δ over their sizes.

    For each group, ``used`` marks the equations that were imposed, and ``unmet`` holds by how much the
    others, which repeat or contradict them at a corner, are missed.
    """

    particular: Floats
    basis: csr_array
    border: Floats
    free: Flags
    sizes: Floats
    used: list[Flags]
    unmet: list[Floats]


def _refuse_empty_rows(level: Collocation, group: Group, linear: Linearisation) -> None:
    empty = ~linear.jacobian[..., : len(group.rule.variables)].any(axis=2) & (linear.residual != 0)
    for point, row in np.argwhere(empty)[:1]:
        where = level.model.region.describe(level.cloud.coordinates[group.points[point]])
        raise BadStart(
            f"Gauss-Newton cannot converge from here: at {where}, {group.rule.labels[row]} does not hold and "
            "does not change with the unknowns. Give a [guess] that is closer to the solution."
        )


def redundant_misses(group: Group, linear: Linearisation) -> tuple[Floats, Floats]:
    """Return by how much each condition that repeats others is missed, and the size of those on values alone."""
    count, variables = group.rule.conditions, group.rule.variables
    rows, right = linear.jacobian[:, :count, : len(variables)].copy(), -linear.residual[:, :count]
    on_values = ~rows[..., [variable.functional.order > 0 for variable in variables]].any(axis=2)
    with np.errstate(all="ignore"):
        sizes = np.where(on_values, np.abs(right) / np.abs(rows).max(axis=2, initial=1e-300), 0.0)
    pivots = _reduce(
        rows,
        right := np.ascontiguousarray(right),
        np.ones((len(rows), len(variables))),
        len(variables),
    )
    return np.where((pivots < 0) & on_values, np.abs(right), 0.0), sizes


def eliminate(
    level: Collocation, linears: list[Linearisation], sizes: Floats, before: Flags | None = None
) -> Elimination:
    """Pivot on the largest terms, given the ``sizes`` of z's entries and which were free ``before``. Collective."""
    size, sizes = (
        level.layout.size,
        np.append(sizes[: level.layout.size], np.ones(level.layout.constants)),
    )
    particular, free, border = (
        np.zeros(size),
        np.ones(size, bool),
        np.zeros((size, level.layout.constants)),
    )
    preference = np.ones(size) if before is None else np.where(before, 1.0, _LOYALTY)
    free[level.pinned] = False
    used, unmet, triples = [], [], []
    with together(level.comm):
        for group, both, linear in zip(level.groups, level.indices, linears, strict=True):
            _refuse_empty_rows(level, group, linear)
            index = both[:, : len(group.rule.variables)]
            rows, right = linear.jacobian * sizes[both][:, None, :], -linear.residual
            pivots = _reduce(rows, right, preference[index], index.shape[1])
            point, row = np.nonzero(pivots >= 0)
            fixed = index[point, pivots[point, row]]
            particular[fixed], free[fixed] = right[point, row] * sizes[fixed], False
            border[fixed] = -rows[point, row, index.shape[1] :] * sizes[fixed, None]
            which, variable = np.nonzero(free[index[point]])
            entries = -rows[point[which], row[which], variable] * sizes[fixed[which]]
            triples.append((entries, fixed[which], index[point[which], variable]))
            used.append(pivots >= 0)
            unmet.append(np.where(pivots >= 0, 0.0, np.abs(right)))
    own = np.flatnonzero(free)
    entries, at, of = (
        np.concatenate(column) for column in zip(*triples, (sizes[own], own, own), strict=True)
    )
    basis = coo_array((entries, (at, (np.cumsum(free) - 1)[of])), (size, len(own))).tocsr()
    return Elimination(particular, basis, border, free, sizes[:size], used, unmet)


def log_pivots(level: Collocation, linears: list[Linearisation], reduced: Elimination) -> float:
    """Return this rank's part of log |det| of the imposed equations in the variables that they fix."""
    result = 0.0
    for group, both, linear, used in zip(
        level.groups, level.indices, linears, reduced.used, strict=True
    ):
        index = both[:, : len(group.rule.variables)]
        fixed = ~reduced.free[index] & ~np.isin(index, level.pinned)
        rows = (
            linear.jacobian[..., : index.shape[1]]
            * (reduced.sizes[index] * fixed)[:, None]
            * used[..., None]
        )
        lengths = np.where(used, np.linalg.norm(rows, axis=2), 1.0)
        rows /= lengths[..., None]
        gram = rows @ rows.transpose(0, 2, 1) + np.eye(used.shape[1]) * ~used[..., None]
        result += (
            np.linalg.slogdet(gram)[1].sum() / 2
            + np.log(lengths).sum()
            - np.log(reduced.sizes[index[fixed]]).sum()
        )
    return result
