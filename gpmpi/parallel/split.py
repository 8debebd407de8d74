"""A distributed matrix whose rows are split into own and ghost columns. All is collective."""

import numpy as np

from gpmpi.arrays import SparseRows
from gpmpi.compiled import jit
from gpmpi.parallel.collective import Comm, offsets
from gpmpi.parallel.ghosts import Ghosts
from gpmpi.parallel.matrices import PETSc, check_indices


@jit
def _split(rows: SparseRows, first: int, size: int) -> SparseRows:
    """Move the entries in own columns to the front, renumbered; return the others as rows."""
    row_starts, columns, entries = rows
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
    return SparseRows(away_starts, away_columns, away_entries)


class SplitMatrix:
    """A PETSc matrix, ``mat``, whose local arrays stay open to compiled loops without a copy.

    It takes over, and rearranges, ``rows`` with sorted global columns, of which this rank owns
    ``width``. ``parts`` has the rows in its own and in its ghost columns, in the extended numbering
    of ``ghosts``. The caller must destroy ``mat``.
    """

    def __init__(self, comm: Comm, rows: SparseRows, width: int) -> None:
        check_indices(comm, rows.starts[-1])
        first = offsets(comm, width)[comm.rank]
        away_starts, away_columns, away_entries = _split(rows, first, width)
        self.ghosts = Ghosts(comm, width, away_columns)
        own_starts = (rows.starts - away_starts).astype(np.int32)
        own = SparseRows(own_starts, rows.columns[: own_starts[-1]], rows.entries[: own_starts[-1]])
        away = SparseRows(away_starts.astype(np.int32), self.ghosts.sites, away_entries)
        self.parts = (own, away)
        arrays = own if comm.size == 1 else (own, away._replace(columns=away_columns))
        sizes = (len(rows.starts) - 1, None), (width, None)
        self.mat = PETSc.Mat().createAIJWithArrays(sizes, arrays, comm=comm)
