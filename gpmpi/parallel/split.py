"""A distributed matrix whose rows are split into own and ghost columns. All is collective."""

import numpy as np

from gpmpi.arrays import Floats, Indices, Ints
from gpmpi.compiled import jit
from gpmpi.parallel.collective import Comm, offsets
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.parallel.matrices import PETSc, check_indices


@jit
def _split(
    row_starts: Ints, columns: Indices, entries: Floats, first: int, size: int
) -> tuple[Ints, Indices, Floats]:
    """Move the entries in own columns to the front, renumbered; return the others as CSR rows."""
    count = 0
    for column in columns:
        count += (column < first) | (column >= first + size)
    away_starts = np.zeros_like(row_starts)
    away_columns = np.empty(count, np.int32)
    away_entries = np.empty(count)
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

    It takes over, and rearranges, CSR rows with sorted global columns, of which this rank owns
    ``width``. ``own`` and ``away`` are (starts, columns, entries) for its own and its ghost
    columns, in the extended numbering of ``ghosts``. The caller must destroy ``mat``.
    """

    def __init__(
        self, comm: Comm, row_starts: Ints, columns: Indices, entries: Floats, width: int
    ) -> None:
        check_indices(comm, row_starts[-1])
        first = offsets(comm, width)[comm.rank]
        away_starts, away_columns, away_entries = _split(row_starts, columns, entries, first, width)
        self.ghosts = Ghosts(comm, width, away_columns)
        own_starts = (row_starts - away_starts).astype(np.int32)
        self.own = own_starts, columns[: own_starts[-1]], entries[: own_starts[-1]]
        self.away = away_starts.astype(np.int32), self.ghosts.sites, away_entries
        away_for_petsc = self.away[0], away_columns, away_entries  # With global columns.
        arrays = self.own if comm.size == 1 else (self.own, away_for_petsc)
        sizes = (len(row_starts) - 1, None), (width, None)
        self.mat = PETSc.Mat().createAIJWithArrays(sizes, arrays, comm=comm)
