"""Solving with a matrix that is triangular in some order, which PETSc does only on one rank."""

import numpy as np
from scipy.sparse import csr_array

from gpmpi.arrays import Flags, Floats, Ints, SparseRows
from gpmpi.compiled import jit
from gpmpi.parallel.collective import Comm, anywhere
from gpmpi.parallel.ghosts import Ghosts


@jit
def _substitute(matrix: SparseRows, waiting: Ints, right: Floats, x: Floats, known: Flags) -> Ints:
    """Solve each waiting row whose other unknowns are known, and return those left."""
    starts, columns, entries = matrix
    left = 0
    for row in waiting:
        total = right[row]
        diagonal = 0.0
        ready = True
        for k in range(starts[row], starts[row + 1]):
            if columns[k] == row:
                diagonal = entries[k]
            elif known[columns[k]]:
                total -= entries[k] * x[columns[k]]
            else:
                ready = False
                break
        if ready:
            x[row] = total / diagonal
            known[row] = True
        else:
            waiting[left] = row
            left += 1
    return waiting[:left]


def solve_triangular(comm: Comm, rows: csr_array, order: Ints, right: Floats) -> Floats:
    """Return this rank's part of A⁻¹ right, where each row reads only earlier unknowns.

    ``order`` lists the local rows in that global order. Ranks substitute as far as they can
    between exchanges of ghosts. Collective.
    """
    ghosts = Ghosts(comm, len(right), rows.indices)
    matrix = SparseRows(rows.indptr.astype(np.int64), ghosts.sites, rows.data)
    x = np.zeros(len(ghosts))
    known = np.zeros(len(ghosts), bool)
    waiting = order.copy()
    while True:
        waiting = _substitute(matrix, waiting, right, x, known)
        if not anywhere(comm, len(waiting) > 0):
            return x[: len(right)]
        x = ghosts.extend(x[: len(right)])
        known = ghosts.extend(known[: len(right)])
