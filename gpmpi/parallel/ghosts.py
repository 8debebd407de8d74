"""Access to entries of vectors, and rows of matrices, that other ranks own. All is collective.

*Extended* numbering counts a rank's own entries first and then its ghosts, in rising global order.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from gpmpi.arrays import Floats, Indices, Ints, starts
from gpmpi.compiled import jit
from gpmpi.parallel.collective import Comm, Route, offsets
from gpmpi.parallel.matrices import PETSc, check_indices


class Ghosts:
    """The entries among the global ``indices`` that are not among this rank's ``size`` own."""

    def __init__(self, comm: Comm, size: int, indices: NDArray[np.integer]) -> None:
        self.comm, self.size, self.bounds = comm, size, offsets(comm, size)
        self.first = int(self.bounds[comm.rank])
        self.indices = np.unique(indices[(indices < self.first) | (indices >= self.first + size)]).astype(np.int32)
        self._route = Route(comm, np.searchsorted(self.bounds, self.indices, side="right") - 1)
        self.asked = self._route.send(self.indices) - self.first

    def __len__(self) -> int:
        return self.size + len(self.indices)

    @property
    def names(self) -> Indices:
        """The global index for each extended one."""
        return np.concatenate([self.first + np.arange(self.size, dtype=np.int32), self.indices])

    def localise(self, indices: NDArray[np.integer]) -> Indices:
        """Turn global indices into extended ones. Not collective."""
        result = (indices - self.first).astype(np.int32, copy=False)
        away = result.view(np.uint32) >= self.size
        result[away] = self.size + np.searchsorted(self.indices, indices[away])
        return result

    def extend[T: np.generic](self, own: NDArray[T]) -> NDArray[T]:
        return np.concatenate([own, self._route.answer(own[self.asked])])

    def collect(self, extended: Floats) -> Floats:
        """Add what each rank holds for its ghosts to their owners' entries, in place, and return those."""
        np.add.at(extended, self.asked, self._route.send(extended[self.size :]))
        return extended[: self.size]

    def rows(self, answers: csr_array) -> csr_array:
        """Return the ghosts' rows of a matrix, given its local rows ``asked``."""
        sizes = np.diff(answers.indptr)
        back = Route(self.comm, np.repeat(self._route.senders, sizes))
        parts = back.send(answers.data), back.send(answers.indices.astype(np.int32))
        row_starts = starts(self._route.answer(sizes.astype(np.int64))).astype(np.int32)
        return csr_array((*parts, row_starts), (len(self.indices), answers.shape[1]))


@jit
def _split(row_starts: Ints, columns: Indices, entries: Floats, first: int, size: int) -> tuple[Ints, Indices, Floats]:
    """Move the entries in own columns to the front, renumbered, and return the others as CSR rows."""
    count = 0
    for column in columns:
        count += (column < first) | (column >= first + size)
    away_starts, away_columns, away_entries = (np.zeros_like(row_starts), np.empty(count, np.int32), np.empty(count))
    own = away = 0
    for row in range(len(row_starts) - 1):
        for k in range(own + away, row_starts[row + 1]):
            if first <= columns[k] < first + size:
                columns[own], entries[own] = columns[k] - first, entries[k]
                own += 1
            else:
                away_columns[away], away_entries[away] = columns[k], entries[k]
                away += 1
        away_starts[row + 1] = away
    return away_starts, away_columns, away_entries


class SplitMatrix:
    """A PETSc matrix, ``mat``, whose local arrays stay open to compiled loops without a copy.

    It takes over CSR rows with sorted global columns, of which this rank owns ``width``. ``own`` and
    ``away`` are (starts, columns, entries) for its own and its ghost columns, in extended numbering.
    """

    def __init__(self, comm: Comm, row_starts: Ints, columns: Indices, entries: Floats, width: int) -> None:
        check_indices(comm, row_starts[-1])
        away = _split(row_starts, columns, entries, offsets(comm, width)[comm.rank], width)
        self.ghosts = Ghosts(comm, width, away[1])
        own_starts = (row_starts - away[0]).astype(np.int32)
        self.own = own_starts, columns[: own_starts[-1]], entries[: own_starts[-1]]
        self.away = away[0].astype(np.int32), self.ghosts.localise(away[1]), away[2]
        arrays = self.own if comm.size == 1 else (self.own, (self.away[0], *away[1:]))
        self.mat = PETSc.Mat().createAIJWithArrays(((len(row_starts) - 1, None), (width, None)), arrays, comm=comm)
