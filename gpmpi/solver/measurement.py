"""What the factor measures at each point: the values, and one functional for each equation.

An equation's derivatives are *folded* into one of them, its pivot, with their coefficients from a
linearisation: ν Δu - b·∇u becomes y = Δu - (b/ν)·∇u. Those that are folded in are not measured.
They come from stencils on the values, and matter only as far as the coefficients have *drifted*
since. Where the equations read no more derivatives than there are equations, nothing is folded.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from gpmpi.arrays import Flags, Floats, Indices, Ints, numbering
from gpmpi.gp.blocks import ABSENT
from gpmpi.gp.conditioning import regress
from gpmpi.gp.factor import Family, independent
from gpmpi.gp.kernels import Kernel, Term
from gpmpi.gp.prediction import Stencils
from gpmpi.parallel.collective import largest, together, total
from gpmpi.solver.echelon import to_echelon
from gpmpi.solver.level import Group, Level, Tangent

# A pivot of higher order is taken even if its term is so many times smaller. Most points then have
# the same pivots, which keeps the covariance tables short.
_ORDER_PREFERENCE = 1e3
_TIE_BREAK = 0.97  # Between equal terms, so that rounding does not choose.
_ROUNDING = 1e-13  # Of a row's largest term.


class Derivatives:
    """Kriging stencils that give every derivative in z from the values alone. Collective."""

    def __init__(self, level: Level, kernels: Sequence[Kernel], reach: int) -> None:
        layout = self._layout = level.layout
        wanted = tuple(dict.fromkeys(f for each in layout.functionals for f in each[1:]))
        slots = [[wanted.index(f) for f in each[1:]] for each in layout.functionals]
        needed = np.zeros((len(level.cloud), len(wanted)), bool)
        for index, own in zip(layout.index, slots, strict=True):
            needed[:, own] |= index[:, 1:] != ABSENT
        rows = numbering(needed)

        # For each derivative in z: where it is, the row of its weights, and its field.
        self._entries = np.hstack([index[:, 1:] for index in layout.index])
        present = self._entries != ABSENT
        fields = np.repeat(np.arange(len(slots)), [len(own) for own in slots])
        self._entries = self._entries[present]
        self._rows = np.hstack([rows[:, own] for own in slots])[present]
        self._fields = np.broadcast_to(fields, present.shape)[present]

        stencils = Stencils(level.cloud, level.cloud.coordinates, reach, level.cloud.zones)
        self._ghosts = stencils.ghosts
        columns = np.arange(len(self._ghosts), dtype=np.int32)[:, None]
        smoothest = max(kernels, key=lambda kernel: kernel.nu)
        with together(level.comm):
            task = stencils.task(smoothest, layout.functionals[0][:1], columns, wanted, rows)
            found = regress([task], int(needed.sum())).rows
        parts = (-found.entries, found.columns, found.starts)
        self._weights = csr_array(parts, (len(found.starts) - 1, len(self._ghosts)))

    def __call__(self, entries: Floats) -> Floats:
        """Return a vector like z with the derivatives of these values, and 0 for the values."""
        found = self._weights @ self._ghosts.extend(self._layout.values(entries))
        result = np.zeros(len(entries))
        result[self._entries] = found[self._rows, self._fields]
        return result

    def transposed(self, weights: Floats) -> Floats:
        """Return the weights on the values that do what these do on the derivatives."""
        spread = np.zeros((self._weights.shape[0], len(self._layout.index)))
        spread[self._rows, self._fields] = weights[self._entries]
        on_values = np.ascontiguousarray(self._weights.T @ spread)
        return self._layout.of_values(self._ghosts.collect(on_values))


class _Folds(NamedTuple):
    """One group's measurements: ``rows`` has 1 at each of the ``pivots``, or is 0 if that is -1.

    Each twin has its own, from its terms in each equation.
    """

    rows: Floats
    pivots: Ints


def _orders(group: Group) -> Ints:
    return np.array([variable.functional.order for variable in group.rule.variables])


def _fold(group: Group, tangent: Tangent, sizes: Floats) -> _Folds:
    orders = _orders(group)
    twins = np.array([variable.twin for variable in group.rule.variables])
    terms = tangent.jacobian * (sizes * (orders > 0))[:, None, :]
    rows = np.concatenate([terms * (twins == k) for k in range(len(group.rule.zones))], axis=1)
    preference = _ORDER_PREFERENCE**orders * _TIE_BREAK ** np.arange(len(orders))
    pivots = to_echelon(rows, np.tile(preference, (len(rows), 1)))
    rows[np.abs(rows) < _ROUNDING] = 0.0
    rows[pivots < 0] = 0.0
    rows *= np.take_along_axis(sizes, pivots, axis=1)[..., None] / sizes[:, None, :]
    return _Folds(rows, pivots)


class Measurement:
    """The map from z to the measurements y, and back. All is collective.

    y is held in a vector like z, in the places of the values and the pivots. ``measured`` marks
    those, and ``exact`` the ones into which nothing is folded. ``sizes`` are the sizes of y, given
    those of z, and 0 elsewhere.

    If it ``folds``, it does so with the coefficients in ``tangents``.
    """

    def __init__(self, level: Level, tangents: list[Tangent], sizes: Floats, folds: bool) -> None:
        self._level = level
        self._folds: list[_Folds] = []
        size = level.layout.size
        self.measured: Flags = np.ones(size, bool)
        self._folded = csr_array((size, size))
        if folds:
            self._fold_all(tangents, sizes)
        self.exact: Flags = self.measured & (np.diff(self._folded.indptr) == 0)
        self.sizes = sizes * self.measured + abs(self._folded) @ sizes

    def _fold_all(self, tangents: list[Tangent], sizes: Floats) -> None:
        level = self._level
        triples = []
        for group, index, tangent in zip(level.groups, level.indices, tangents, strict=True):
            rows, pivots = folds = _fold(group, tangent, sizes[index])
            self._folds.append(folds)
            self.measured[index[:, _orders(group) > 0]] = False
            point, row = np.nonzero(pivots >= 0)
            self.measured[index[point, pivots[point, row]]] = True
            point, row, variable = np.nonzero(rows * ~self.measured[index][:, None, :])
            pivot = index[point, pivots[point, row]]
            triples.append((rows[point, row, variable], pivot, index[point, variable]))
        entries, at, of = (np.concatenate(column) for column in zip(*triples, strict=True))
        self._folded = coo_array((entries, (at, of)), self._folded.shape).tocsr()

    def of(self, entries: Floats) -> Floats:
        """Return y, given z."""
        if not self._folds:
            return entries
        return entries * self.measured + self._folded @ entries

    def unfolded(self, measurements: Floats, derivatives: Derivatives | None) -> Floats:
        """Return z, given y. Without ``derivatives``, what is not measured is 0."""
        if derivatives is None:
            return measurements
        unmeasured = derivatives(measurements) * ~self.measured
        return measurements + unmeasured - self._folded @ unmeasured

    def pulled_back(self, weights: Floats, derivatives: Derivatives | None) -> Floats:
        """Return the weights on y that do what these do on z: the transpose of ``unfolded``."""
        if derivatives is None:
            return weights * self.measured
        unmeasured = weights * ~self.measured - self._folded.T @ weights
        return weights * self.measured + derivatives.transposed(unmeasured)

    def drift(self, tangents: list[Tangent], smooth: Floats, local: Floats) -> float:
        """Return the largest share of an equation that the measurements miss.

        That is taken over all points, where z has the ``smooth`` sizes, and at the worst point,
        where it has the ``local`` ones. If an equation has derivatives at a point where it had
        none, it is all of it.
        """
        if not self._folds:
            return 0.0
        squares = []
        worst = 0.0
        level = self._level
        for group, index, tangent, folds in zip(
            level.groups, level.indices, tangents, self._folds, strict=True
        ):
            on_pivots = np.take_along_axis(tangent.jacobian, folds.pivots[:, None, :], axis=2)
            left = (tangent.jacobian - on_pivots @ folds.rows) * ~self.measured[index][:, None, :]
            missed = tangent._replace(jacobian=left)
            both = [missed.reach(smooth[index]), tangent.reach(smooth[index])]
            squares.append(np.square(both).sum(axis=1))
            reach = tangent.reach(local[index])
            shares = missed.reach(local[index]) / np.where(reach > 0, reach, 1.0)
            is_folded = (
                (folds.pivots >= 0)
                .reshape(len(index), len(group.rule.zones), len(group.rule.labels))
                .any(axis=1)
            )
            shares[~is_folded & (shares > np.sqrt(_ROUNDING))] = np.inf
            worst = max(worst, shares.max(initial=0.0))
        comm = level.comm
        missing, whole = total(comm, np.hstack(squares))
        overall = np.sqrt(missing / np.where(whole > 0, whole, 1.0)).max()
        drift = min(largest(comm, np.array([overall, worst])), 1.0)
        return drift if drift > 100 * _ROUNDING else 0.0

    def families(self, kernels: Sequence[Kernel]) -> list[Family]:
        """Return the measurements for the factor. Fields that an equation joins are one family."""
        layout = self._level.layout
        if not self._folds:
            return independent(layout, kernels)
        # A *channel* is a functional of a field: a column of this table.
        index = np.hstack(layout.index)
        terms = [
            Term(k, f) for k, functionals in enumerate(layout.functionals) for f in functionals
        ]
        point_of, channel_of = np.nonzero(index != ABSENT)
        folded = self._folded.tocoo()
        pivots = channel_of[folded.row]
        others = channel_of[folded.col]
        seen = np.zeros((len(terms), len(terms)))
        seen[pivots, others] = 1
        seen[channel_of[self.measured], channel_of[self.measured]] = 1
        reads = total(self._level.comm, seen) > 0

        column_of = numbering(reads)
        coefficients = np.zeros((len(index), int(reads.sum())))
        coefficients[:, column_of.diagonal()[reads.diagonal()]] = 1.0
        coefficients[point_of[folded.row], column_of[pivots, others]] = folded.data
        index = np.where(np.append(self.measured, False)[index], index, np.int32(ABSENT))

        owner = np.eye(len(kernels))[[term.field for term in terms]]
        count, family_of = connected_components(owner.T @ reads @ owner, directed=False)
        table = _Channels(terms, index, column_of, coefficients)
        return [table.family(np.flatnonzero(family_of == k), kernels) for k in range(count)]


class _Channels(NamedTuple):
    """Column ``column_of[a, b]`` of ``coefficients`` multiplies channel b where a is the pivot."""

    terms: list[Term]
    entries: Indices
    column_of: Indices
    coefficients: Floats

    def family(self, fields: Ints, kernels: Sequence[Kernel]) -> Family:
        """Return the family of these fields, with their values first."""
        place = {field: k for k, field in enumerate(fields.tolist())}
        measured = np.flatnonzero(self.column_of.diagonal() >= 0)
        slots = [channel for channel in measured if self.terms[channel].field in place]
        slots.sort(key=lambda channel: self.terms[channel].functional.order > 0)
        combinations = []
        for slot in slots:
            others = [each for each in np.flatnonzero(self.column_of[slot] >= 0) if each != slot]
            combination = []
            for channel in [slot, *others]:
                field, functional, _ = self.terms[channel]
                column = int(self.column_of[slot, channel])
                combination.append(Term(place[field], functional, column))
            combinations.append(tuple(combination))
        own_kernels = tuple(kernels[field] for field in fields)
        return Family(own_kernels, tuple(combinations), self.entries[:, slots], self.coefficients)
