"""Access to entries of vectors, and rows of matrices, that other ranks own. All is collective.

*Extended* numbering counts a rank's own entries first and then its ghosts, in rising global order.
"""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from gpmpi.arrays import Floats, Indices, starts
from gpmpi.parallel.collective import Comm, Route, offsets


class Ghosts:
    """The entries among the global ``indices`` that are not among this rank's ``size`` own."""

    def __init__(self, comm: Comm, size: int, indices: NDArray[np.integer]) -> None:
        self.comm, self.size, self.bounds = comm, size, offsets(comm, size)
        self.first = int(self.bounds[comm.rank])
        self.indices = np.unique(
            indices[(indices < self.first) | (indices >= self.first + size)]
        ).astype(np.int32)
        self._route = Route(comm, np.searchsorted(self.bounds, self.indices, side="right") - 1)
        self.asked = self._route.send(self.indices) - self.first
        self._wanted = indices

    @cached_property
    def sites(self) -> Indices:
        """The extended index of each of the global indices that were given."""
        return self.localise(self._wanted)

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
