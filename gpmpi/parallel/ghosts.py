"""Access to entries of vectors, and rows of matrices, that other ranks own.

*Extended* numbering counts a rank's own entries first and then its ghosts, in rising global order.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from gpmpi.arrays import Indices, starts
from gpmpi.parallel.collective import Comm, offsets
from gpmpi.parallel.stars import StarForest


class Ghosts:
    """The entries among the global ``indices`` that are not among this rank's ``size`` own.

    Making one is collective, and its exchanges then involve only neighbours. In each exchange, all
    ranks must give arrays of one dtype and trailing shape. A single rank has no ghosts: it starts
    no PETSc, and ``extend`` and ``localise`` may return their argument, so do not write to their
    results.

    Attributes:
        bounds: Rank r owns the global indices from ``bounds[r]`` up to ``bounds[r + 1]``.
        first: The global index of this rank's first entry.
        indices: The ghosts' global indices, rising.
        asked: The local indices of the own entries that are ghosts on some other rank, rising.
    """

    def __init__(self, comm: Comm, size: int, indices: NDArray[np.integer]) -> None:
        self.comm = comm
        self.size = size
        self.bounds = offsets(comm, size)
        self.first = int(self.bounds[comm.rank])
        self.indices: Indices = np.empty(0, np.int32)
        self.asked: Indices = np.empty(0, np.int32)
        self._forest: StarForest | None = None
        # Only one of these two is held at a time, since each can be as long as a matrix's entries.
        self._given: NDArray[np.integer] | None = indices
        self._sites: Indices = np.empty(0, np.int32)
        if comm.size == 1:
            return

        away = (indices < self.first) | (indices >= self.first + size)
        self.indices = np.unique(indices[away]).astype(np.int32)
        owners = self._owners()
        self._forest = StarForest(comm, size, owners, self.indices - self.bounds[owners])
        is_asked = np.zeros(size, bool)
        self._forest.add(np.ones(len(self.indices), bool), is_asked)
        self.asked = np.flatnonzero(is_asked).astype(np.int32)

    def _owners(self) -> NDArray[np.intp]:
        return np.searchsorted(self.bounds, self.indices, side="right") - 1

    def __len__(self) -> int:
        """The number of extended entries."""
        return self.size + len(self.indices)

    @property
    def sites(self) -> Indices:
        """The extended index of each of the global indices that were given. Not collective."""
        if self._given is not None:
            self.localise(self._given)
        return self._sites

    @property
    def names(self) -> Indices:
        """The global index for each extended one. Not collective."""
        return np.concatenate([self.first + np.arange(self.size, dtype=np.int32), self.indices])

    def localise(self, indices: NDArray[np.integer]) -> Indices:
        """Turn the global indices of own entries and ghosts into extended ones. Not collective.

        Given the very array that this was made from, it keeps the result as ``sites`` and lets go
        of that array.
        """
        if self._forest is None:
            result = np.require(indices, np.int32, ["C_CONTIGUOUS", "WRITEABLE"])
        else:
            result = (indices - self.first).astype(np.int32, copy=False)
            away = result.view(np.uint32) >= self.size  # Negative numbers read as large ones.
            result[away] = self.size + np.searchsorted(self.indices, indices[away])
        if indices is self._given:
            self._sites = result
            self._given = None
        return result

    def extend[T: np.generic](self, own: NDArray[T]) -> NDArray[T]:
        """Return the rows ``own``, shape (size, ...), followed by the ghosts' rows. Collective."""
        if self._forest is None:
            return own if own.flags.carray else own.copy()
        extended = np.empty((len(self), *own.shape[1:]), own.dtype)
        extended[: self.size] = own
        self._forest.broadcast(extended[: self.size], extended[self.size :])
        return extended

    def collect[T: np.generic](self, extended: NDArray[T]) -> NDArray[T]:
        """Add each ghost's row to its owner's, in place, and return the own rows. Collective.

        This is the transpose of ``extend``. An owner adds in the order of the senders' ranks.
        """
        own = extended[: self.size]
        if self._forest is not None:
            self._forest.add(extended[self.size :], own)
        return own

    def rows(self, answers: csr_array) -> csr_array:
        """Return the ghosts' rows of a matrix, given its local rows ``asked``. Collective.

        Columns keep their numbers, and entries their order within each row.
        """
        shape = (len(self.indices), answers.shape[1])
        if self._forest is None:
            return csr_array(shape, dtype=answers.dtype)

        # Each ghost learns where its row lies among the entries of its owner's answers.
        own_spans = np.zeros((self.size, 2), np.int32)
        own_spans[self.asked, 0] = answers.indptr[:-1]
        own_spans[self.asked, 1] = np.diff(answers.indptr)
        spans = np.empty((len(self.indices), 2), np.int32)
        self._forest.broadcast(own_spans, spans)
        their_starts, lengths = spans.T
        row_starts = starts(lengths).astype(np.int32)
        count = row_starts[-1]

        places = np.arange(count, dtype=np.int32)
        places += np.repeat(their_starts - row_starts[:-1], lengths)
        by_entry = StarForest(self.comm, answers.nnz, np.repeat(self._owners(), lengths), places)
        entries = np.empty(count, answers.dtype)
        columns = np.empty(count, np.int32)
        by_entry.broadcast(np.ascontiguousarray(answers.data), entries)
        by_entry.broadcast(np.ascontiguousarray(answers.indices, np.int32), columns)
        by_entry.destroy()
        return csr_array((entries, columns, row_starts), shape)
