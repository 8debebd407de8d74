"""Solving with a distributed matrix that is triangular in some order, for which PETSc has no parallel form."""

import numpy as np
from scipy.sparse import csr_array

from gpmpi.arrays import Flags, Floats, Indices, Ints
from gpmpi.compiled import jit
from gpmpi.parallel.collective import Comm, anywhere
from gpmpi.parallel.ghosts import Ghosts


@jit
def _substitute(
    starts: Ints,
    columns: Indices,
    entries: Floats,
    waiting: Ints,
    right: Floats,
    x: Floats,
    known: Flags,
) -> Ints:
    """Solve each waiting row whose other unknowns are known, and return those left."""
    left = 0
    for row in waiting:
        total, diagonal, ready = right[row], 0.0, True
        for k in range(starts[row], starts[row + 1]):
            if columns[k] == row:
                diagonal = entries[k]
            elif known[columns[k]]:
                total -= entries[k] * x[columns[k]]
            else:
                ready = False
                break
        if ready:
            x[row], known[row] = total / diagonal, True
        else:
            waiting[left] = row
            left += 1
    return waiting[:left]


def solve_triangular(comm: Comm, rows: csr_array, order: Ints, right: Floats) -> Floats:
    """Return this rank's part of A⁻¹ right, where a row reads only unknowns earlier in a global order.

    ``order`` lists the local rows in that order. Ranks substitute as far as they can between exchanges
    of halos. Collective.
    """
    ghosts = Ghosts(comm, len(right), rows.indices)
    matrix = rows.indptr.astype(np.int64), ghosts.localise(rows.indices), rows.data
    x, known, waiting = np.zeros(len(ghosts)), np.zeros(len(ghosts), bool), order.copy()
    while anywhere(comm, len(waiting := _substitute(*matrix, waiting, right, x, known)) > 0):
        x, known = ghosts.extend(x[: len(right)]), ghosts.extend(known[: len(right)])
    return x[: len(right)]
