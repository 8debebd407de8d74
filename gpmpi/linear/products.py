"""A sparse matrix times many columns, in SIMD lanes, which SciPy's product does without."""

import numpy as np
from scipy.sparse import csr_array

from gpmpi.arrays import Floats, SparseRows
from gpmpi.compiled import jit_reordering


@jit_reordering
def _multiply(rows: SparseRows, columns: Floats, result: Floats) -> None:
    """Four entries at a time share each load and store of the sums."""
    starts, reads, entries = rows
    for row in range(len(result)):
        sums = result[row]
        tail = starts[row + 1] - (starts[row + 1] - starts[row]) % 4
        for k in range(starts[row], tail, 4):
            a, b, c, d = entries[k : k + 4]
            p, q = columns[reads[k]], columns[reads[k + 1]]
            r, s = columns[reads[k + 2]], columns[reads[k + 3]]
            for j in range(len(sums)):
                sums[j] += a * p[j] + b * q[j] + c * r[j] + d * s[j]
        for k in range(tail, starts[row + 1]):
            a, p = entries[k], columns[reads[k]]
            for j in range(len(sums)):
                sums[j] += a * p[j]


def times(matrix: csr_array, columns: Floats) -> Floats:
    """Return the product, of shape (rows, columns)."""
    result = np.zeros((matrix.shape[0], columns.shape[1]))
    rows = SparseRows(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data)
    _multiply(rows, np.ascontiguousarray(columns), result)
    return result
