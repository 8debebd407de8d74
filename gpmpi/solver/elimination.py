"""Solving the linearised equations point by point: A δ = -F becomes δ = δ₀ + Z w, with w free."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from gpmpi.arrays import Flags, Floats, Indices, Ints, SparseRows, numbering, starts
from gpmpi.compiled import jit
from gpmpi.parallel.collective import together
from gpmpi.solver.echelon import to_echelon
from gpmpi.solver.failures import BadStart
from gpmpi.solver.level import Group, Level, Tangent

# How much better a new pivot must be. A change costs a new preconditioner, of which nonlinear
# diffusion would otherwise need five times as many.
_LOYALTY = 30.0


@dataclass(frozen=True)
class Elimination:
    """δ = particular + basis · w + border · (change of the constants), on this rank.

    w stands for the ``free`` entries of δ over their ``sizes``, and the equations settle those
    that are ``fixed``. For each group, ``used`` marks the equations that were imposed. The others
    repeat or contradict them at a corner, and are missed by ``unmet``.
    """

    particular: Floats
    basis: csr_array
    border: Floats
    free: Flags
    fixed: Flags
    sizes: Floats
    used: list[Flags]
    unmet: list[Floats]


@jit
def _reduce(
    tangent: Tangent, index: Indices, sizes: Floats, preference: Floats, rows: Floats
) -> tuple[Ints, int]:
    """Fill ``rows`` with a group's scaled Jacobian, its border and F, and reduce them.

    Return the pivots, and the flat index of an equation that cannot be met, or -1.
    """
    points, equations, variables = tangent.jacobian.shape
    preferred = np.empty((points, variables))
    hopeless = -1
    for p in range(points):
        for v in range(variables):
            preferred[p, v] = preference[index[p, v]]
        for e in range(equations):
            has_terms = False
            for v in range(variables):
                rows[p, e, v] = tangent.jacobian[p, e, v] * sizes[index[p, v]]
                has_terms |= rows[p, e, v] != 0
            for j in range(tangent.on_constants.shape[2]):
                rows[p, e, variables + j] = tangent.on_constants[p, e, j]
            rows[p, e, -1] = tangent.residual[p, e]
            if hopeless < 0 and not has_terms and tangent.residual[p, e] != 0:
                hopeless = p * equations + e
    return to_echelon(rows, preferred), hopeless


@jit
def _count_terms(index: Indices, pivots: Ints, free: Flags, lengths: Ints) -> None:
    """Mark a group's pivots as not ``free``, and give their rows of Z the free entries there."""
    for p in range(len(index)):
        for pivot in pivots[p]:
            if pivot >= 0:
                free[index[p, pivot]] = False
        count = 0
        for entry in index[p]:
            count += free[entry]
        for pivot in pivots[p]:
            if pivot >= 0:
                lengths[index[p, pivot]] = count


@jit
def _substitute(
    index: Indices,
    rows: Floats,
    pivots: Ints,
    sizes: Floats,
    number: Indices,
    basis: SparseRows,
    particular: Floats,
    border: Floats,
) -> None:
    """Write a group's rows of Z, δ₀ and the border. ``number`` is each entry's column, or -1."""
    variables = index.shape[1]
    for p in range(len(index)):
        for entry in index[p]:
            if number[entry] >= 0:
                basis.columns[basis.starts[entry]] = number[entry]
                basis.entries[basis.starts[entry]] = sizes[entry]
        for e in range(pivots.shape[1]):
            if pivots[p, e] < 0:
                continue
            settled = index[p, pivots[p, e]]
            particular[settled] = -rows[p, e, -1] * sizes[settled]
            for j in range(border.shape[1]):
                border[settled, j] = -rows[p, e, variables + j] * sizes[settled]
            at = basis.starts[settled]
            for v in range(variables):
                if number[index[p, v]] >= 0:
                    basis.columns[at] = number[index[p, v]]
                    basis.entries[at] = -rows[p, e, v] * sizes[settled]
                    at += 1


def _bad_start(level: Level, group: Group, equation: int) -> BadStart:
    point, row = divmod(equation, len(group.rule.labels))
    where = level.model.region.describe(level.cloud.coordinates[group.points[point]])
    return BadStart(
        f"Gauss-Newton cannot converge from here: at {where}, {group.rule.labels[row]} does not "
        "hold and does not change with the unknowns. Give a [guess] that is closer to the solution."
    )


def eliminate(
    level: Level, tangents: list[Tangent], sizes: Floats, last: Elimination | None = None
) -> Elimination:
    """Solve each equation for its largest term, given the ``sizes`` of z's entries. Collective.

    An entry of size 0 takes no part. The pivots of the ``last`` elimination are kept if they
    still serve. Raises BadStart if an equation that does not hold has no term left.
    """
    size = level.layout.size
    constants = tangents[0].on_constants.shape[2]
    preference = np.ones(size) if last is None else np.where(last.fixed, _LOYALTY, 1.0)
    free = sizes > 0
    free[level.pinned] = False
    preference[level.pinned] = 0.0
    lengths = np.zeros(size, np.int64)
    reduced = []
    with together(level.comm):
        for group, index, tangent in zip(level.groups, level.indices, tangents, strict=True):
            rows = np.empty((*tangent.residual.shape, index.shape[1] + constants + 1))
            tangent = Tangent(*map(np.ascontiguousarray, tangent))
            pivots, hopeless = _reduce(tangent, index, sizes, preference, rows)
            if hopeless >= 0:
                raise _bad_start(level, group, hopeless)
            _count_terms(index, pivots, free, lengths)
            reduced.append((rows, pivots))

    row_starts = starts(lengths + free).astype(np.int32)
    basis = SparseRows(row_starts, np.empty(row_starts[-1], np.int32), np.empty(row_starts[-1]))
    particular = np.zeros(size)
    border = np.zeros((size, constants))
    number = numbering(free)
    for index, (rows, pivots) in zip(level.indices, reduced, strict=True):
        _substitute(index, rows, pivots, sizes, number, basis, particular, border)
    return Elimination(
        particular=particular,
        basis=csr_array((basis.entries, basis.columns, row_starts), (size, int(free.sum()))),
        border=border,
        free=free,
        fixed=~free & (sizes > 0),
        sizes=sizes,
        used=[pivots >= 0 for _, pivots in reduced],
        unmet=[np.abs(rows[..., -1]) * (pivots < 0) for rows, pivots in reduced],
    )


def settling(level: Level, tangents: list[Tangent], elimination: Elimination) -> csr_array:
    """Return the matrix that turns any residuals into δ₀, by the same pivots. Not collective.

    The residuals run by group, then by equation, then by point.
    """
    sizes = elimination.sizes
    preference = np.where(elimination.fixed, 1.0, 0.0)
    preference[level.pinned] = 0.0
    triples = []
    first = 0
    for index, tangent in zip(level.indices, tangents, strict=True):
        points, equations = tangent.residual.shape
        identity = np.broadcast_to(np.eye(equations), (points, equations, equations))
        rows = np.concatenate([tangent.jacobian * sizes[index][:, None], identity], axis=2)
        pivots = to_echelon(rows, preference[index])
        point, row = np.nonzero(pivots >= 0)
        settled = index[point, pivots[point, row]]
        entries = -rows[point, row, index.shape[1] :] * sizes[settled, None]
        columns = first + point[:, None] + points * np.arange(equations)
        triples.append((entries.ravel(), settled.repeat(equations), columns.ravel()))
        first += points * equations
    entries, at, of = (np.concatenate(column) for column in zip(*triples, strict=True))
    return csr_array((entries, (at, of)), (len(sizes), first))


def log_pivots(level: Level, tangents: list[Tangent], elimination: Elimination) -> float:
    """Return this rank's part of log |det| of the imposed equations, in the entries they fix."""
    result = 0.0
    for index, tangent, used in zip(level.indices, tangents, elimination.used, strict=True):
        fixed = elimination.fixed[index] & ~np.isin(index, level.pinned)
        sizes = elimination.sizes[index]
        rows = tangent.jacobian * (sizes * fixed)[:, None] * used[..., None]
        lengths = np.where(used, np.linalg.norm(rows, axis=2), 1.0)
        rows /= lengths[..., None]
        gram = rows @ rows.transpose(0, 2, 1) + np.eye(used.shape[1]) * ~used[..., None]
        result += np.linalg.slogdet(gram)[1].sum() / 2
        result += np.log(lengths).sum() - np.log(sizes[fixed]).sum()
    return result
