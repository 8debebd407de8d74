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
    """Move the entries in own columns to the front, renumbered, and return the others as CSR rows."""
    count = 0
    for column in columns:
        count += (column < first) | (column >= first + size)
    away_starts, away_columns, away_entries = (
        np.zeros_like(row_starts),
        np.empty(count, np.int32),
        np.empty(count),
    )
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

    def __init__(
        self, comm: Comm, row_starts: Ints, columns: Indices, entries: Floats, width: int
    ) -> None:
        check_indices(comm, row_starts[-1])
        away = _split(row_starts, columns, entries, offsets(comm, width)[comm.rank], width)
        self.ghosts = Ghosts(comm, width, away[1])
        own_starts = (row_starts - away[0]).astype(np.int32)
        self.own = own_starts, columns[: own_starts[-1]], entries[: own_starts[-1]]
        self.away = away[0].astype(np.int32), self.ghosts.localise(away[1]), away[2]
        arrays = self.own if comm.size == 1 else (self.own, (self.away[0], *away[1:]))
        self.mat = PETSc.Mat().createAIJWithArrays(
            ((len(row_starts) - 1, None), (width, None)), arrays, comm=comm
        )
