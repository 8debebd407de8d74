"""Finding every switch and pulse in the data before the first step. All is collective.

A cell is one point over a span of time. It is cut until no watched part can change much in it, by
interval bounds, so nothing hides between the cuts. A change that is left in a cell too short to cut
is a switch.
"""

from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from sympy import Expr

from gpmpi.arrays import Flags, Floats, Ints
from gpmpi.errors import InputError
from gpmpi.language.intervals import Interval
from gpmpi.language.symbols import Positive
from gpmpi.parallel.collective import Comm, largest, together
from gpmpi.stepping.forcing import Forcing

# A part's level changes by 1 over its whole range or, if it is steep, with each factor of
# e^_E_FOLDS, which is about 1,100.
_E_FOLDS = 7.0
_FAINTEST = 1e-6  # Of a steep part's peak: below the default tolerance, its level stays put.
_LEAST_RANGE = 1e-3  # Of a part's size, so that rounding in a constant is no change.
_PLAIN = 1 / 8  # The change of level that a cell may hold.

# Where a cell is cut: unevenly, so that the cuts keep step with no period.
_CUTS = np.array([0.0, 0.2361, 0.5137, 0.7639, 1.0])
_FINEST = 8 * np.finfo(float).eps  # Of the time: a shorter cell has too few floats to cut.
EARLIEST = 1e-30  # Of the run. Near t = 0 floats get ever finer, and the cuts must end somewhere.

_MOST_SPANS = 4_000_000  # To be cut at once: a few million switches, or some 100,000 periods.
_MOST_CELLS = 1 << 20  # Held at once on all ranks; more are taken in halves of the time.
_CHUNK_NUMBERS = 1 << 21  # In each end of all the bounds of one evaluation.
_LEAST_CHUNK = 64  # Cells, so that a large formula is still evaluated on arrays.


class Cells(NamedTuple):
    """Cell k is the point ``point[k]`` of a forcing, from ``start[k]`` to ``end[k]``."""

    point: Ints
    start: Floats
    end: Floats

    def subset(self, keep: Flags | Ints | slice) -> "Cells":
        """Return the cells that ``keep`` indexes."""
        return Cells(self.point[keep], self.start[keep], self.end[keep])

    @classmethod
    def joined(cls, pieces: list["Cells"]) -> "Cells":
        """Return the cells of all the pieces, of which there may be none."""
        empty = cls(np.empty(0, np.int64), np.empty(0), np.empty(0))
        return cls(*map(np.concatenate, zip(empty, *pieces, strict=True)))


class Changes(NamedTuple):
    """Rising spans of time that do not overlap, and a part's fastest change of level in each."""

    start: Floats
    end: Floats
    rate: Floats

    @classmethod
    def fastest(cls, start: Floats, end: Floats, change: Floats) -> "Changes":
        """Keep the greatest ``change`` among the cells that share a span."""
        starts, first, which = np.unique(start, return_index=True, return_inverse=True)
        most = np.zeros(len(starts))
        np.maximum.at(most, which, change)
        return cls(starts, end[first], most / (end[first] - starts))


class Survey:
    """A survey of one forcing up to ``end``.

    ``run`` fills in this rank's ``switches``, as cells, and its list of gradual ``changes``.
    """

    def __init__(self, comm: Comm, forcing: Forcing, end: float) -> None:
        self._comm = comm
        self._forcing = forcing
        self._end = end
        self._sized = list(dict.fromkeys([*forcing.watched, *forcing.gates]))
        # The negated least and the greatest value of each, so far. A batch is judged by what was
        # agreed before it, so that the outcome does not depend on how the points are shared out.
        self._seen = np.full((len(self._sized), 2), -np.inf)
        self._agree()
        self._switches: dict[Expr, list[Cells]] = {part: [] for part in forcing.watched}
        self._changes: dict[Expr, list[Changes]] = {part: [] for part in forcing.watched}
        self._poles: set[Expr] = set()

    def _agree(self) -> None:
        """Bring the peaks and ranges up to what all ranks have seen."""
        self._comm.Allreduce(MPI.IN_PLACE, self._seen, MPI.MAX)
        peaks = np.maximum(self._seen.max(axis=1), 0.0)
        with np.errstate(over="ignore"):
            ranges = np.maximum(self._seen.sum(axis=1), _LEAST_RANGE * peaks)
        self._peaks = dict(zip(self._sized, peaks.tolist(), strict=True))
        self._ranges = dict(zip(self._sized, ranges.tolist(), strict=True))

    def _note_sizes(self, values: dict[Expr, Interval]) -> None:
        live = self._forcing.live(values, self._peaks)
        for row, node in zip(self._seen, self._sized, strict=True):
            value = values[node].low
            counted, value = np.broadcast_arrays(live[node] & np.isfinite(value), value)
            row[0] = np.max(-value, where=counted, initial=row[0])
            row[1] = np.max(value, where=counted, initial=row[1])

    def _rise(self, part: Expr, low: Floats, high: Floats) -> Floats:
        """Return the change of a part's level between two values, or magnitudes if it is steep."""
        tiny = np.finfo(float).tiny
        if isinstance(part, Positive):
            return high - low
        if self._forcing.is_steep(part):
            floor = _FAINTEST * self._peaks[part] + tiny
            return (np.log(np.abs(high) + floor) - np.log(np.abs(low) + floor)) / _E_FOLDS
        return (high - low) / (self._ranges[part] + tiny)

    def _cut(self, parents: Cells) -> Cells:
        """Cut cells, note what the pieces show, and return those still in doubt. Not collective."""
        edges = parents.start[:, None] + (parents.end - parents.start)[:, None] * _CUTS
        edges[:, -1] = parents.end
        times = Interval(edges[:, :-1], edges[:, 1:])
        cells = Cells(np.broadcast_to(parents.point[:, None], times.low.shape), *times)
        finest = cells.end - cells.start <= _FINEST * cells.end + EARLIEST * self._end
        values = self._forcing.bounds(parents.point, Interval(edges, edges))
        bounds = self._forcing.bounds(parents.point, times)
        live = self._forcing.live(bounds, self._peaks)
        self._note_sizes(values)

        doubtful = np.zeros(finest.shape, bool)
        changes = {}
        for part in self._forcing.watched:
            reach = bounds[part].magnitude if self._forcing.is_steep(part) else bounds[part]
            wide = live[part] & (self._rise(part, *reach) > _PLAIN)
            if isinstance(part, Positive):
                # Two sides that are equal all along, as in max(a, b), would stay in doubt however
                # short the cell.
                tied = values[part.args[0]].low == 0
                wide &= ~(tied[:, :-1] & tied[:, 1:])
            doubtful |= wide
            at_edges = values[part].low
            change = np.abs(self._rise(part, at_edges[:, :-1], at_edges[:, 1:]))
            changes[part] = np.where(live[part] & np.isfinite(change), change, 0.0)
            if (wide & finest & np.isinf(reach.high - reach.low)).any():
                self._poles.add(part)
        for part, change in changes.items():
            self._switches[part].append(cells.subset(finest & (change > _PLAIN / 2)))
            plain = ~doubtful & ~finest & (change > 0)
            if plain.any():
                fastest = Changes.fastest(cells.start[plain], cells.end[plain], change[plain])
                self._changes[part].append(fastest)
        return cells.subset(doubtful & ~finest)

    def _refine(self, cells: Cells) -> None:
        """Cut cells until no rank has any in doubt."""
        comm = self._comm
        chunk = max(_CHUNK_NUMBERS // (len(_CUTS) * self._forcing.size), _LEAST_CHUNK)
        pending = [(cells, 1.0)]  # With the share of the run's cells that they stand for.
        while pending:
            cells, share = pending.pop()
            count = comm.allreduce(len(cells.point))
            if count == 0:
                continue
            spans = comm.allreduce(len(np.unique(cells.start)), MPI.MAX)
            if spans > share * _MOST_SPANS:
                raise InputError(
                    "The data switch or swing too often to follow: the limit is about a million "
                    "switches or 100,000 periods. Shorten time.end, or replace what is fast by its "
                    "average."
                )
            middle = (largest(comm, cells.start) - largest(comm, -cells.start)) / 2
            later = cells.start > middle
            if count > _MOST_CELLS and comm.allreduce(int(later.sum())):
                pending += [(cells.subset(later), share / 2), (cells.subset(~later), share / 2)]
                continue
            with together(comm), np.errstate(all="ignore"):
                pieces = [
                    self._cut(cells.subset(slice(k, k + chunk)))
                    for k in range(0, len(cells.point), chunk)
                ]
            self._agree()
            pending.append((Cells.joined(pieces), share))

    def run(self, edges: Floats) -> None:
        """Survey every point over the spans between the rising times ``edges``.

        Raises InputError if the data change too often to follow.
        """
        points = np.arange(self._forcing.count)
        all_points = self._comm.allreduce(len(points))
        spans = max(_MOST_CELLS // max(all_points, 1), 1)
        for first in range(0, len(edges) - 1, spans):
            slab = edges[first : first + spans + 1]
            starts = np.repeat(slab[:-1], len(points))
            ends = np.repeat(slab[1:], len(points))
            self._refine(Cells(np.tile(points, len(slab) - 1), starts, ends))

        # A pole is either cancelled, as in sin(t)/t, and best not approached; or its flanks are
        # wide enough to see.
        watched = self._forcing.watched
        own_poles = np.array([part in self._poles for part in watched], int)
        poles = self._comm.allreduce(own_poles)
        kept = [part for part, pole in zip(watched, poles, strict=True) if not pole]
        self.switches = Cells.joined([cells for part in kept for cells in self._switches[part]])
        self.changes = [changes for part in kept for changes in self._changes[part]]
