"""Where each measured functional sits in the vector z."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpmpi.arrays import Flags, Floats, Indices
from gpmpi.gp.conditioning import ABSENT
from gpmpi.gp.kernels import Functional
from gpmpi.parallel.collective import Comm, offsets


@dataclass(frozen=True)
class Layout:
    """z runs point by point, and within a point by field and functional.

    ``index[k][i, f]`` is the local index of functional ``functionals[k][f]`` of field k at this rank's
    point i, or ABSENT. Functional 0 is the value. ``start`` is the global index of local index 0.
    After its ``size`` entries every rank keeps a copy of the unknown ``constants``.
    """

    functionals: tuple[tuple[Functional, ...], ...]
    index: tuple[Indices, ...]
    size: int
    start: int
    constants: int = 0

    @classmethod
    def of(
        cls,
        comm: Comm,
        functionals: tuple[tuple[Functional, ...], ...],
        measured: Flags,
        constants: int = 0,
    ) -> "Layout":
        """Number the true entries of ``measured``, which has a column for each functional. Collective."""
        index = np.full(measured.shape, ABSENT, np.int32)
        size = int(measured.sum())
        index[measured] = np.arange(size)
        parts = np.split(index, np.cumsum([len(each) for each in functionals])[:-1], axis=1)
        return cls(
            functionals,
            tuple(map(np.ascontiguousarray, parts)),
            size,
            int(offsets(comm, size)[comm.rank]),
            constants,
        )

    def global_index(self, field: int) -> Indices:
        return np.where(self.index[field] == ABSENT, ABSENT, self.index[field] + self.start).astype(
            np.int32
        )

    def table(self, z: Floats, field: int) -> Floats:
        """Return a field's part of z by point and functional, with NaN where nothing is measured."""
        return np.append(z, np.nan)[self.index[field]]

    def vector(self, tables: Sequence[Floats], constants: Floats | float = 0.0) -> Floats:
        """Return z, given arrays that broadcast to each field's table."""
        z = np.empty(self.size + self.constants + 1)
        for index, table in zip(self.index, tables, strict=True):
            z[index] = table
        z[self.size : -1] = constants
        return z[:-1]

    def values(self, z: Floats) -> Floats:
        """Return the fields' values, shape (points, fields)."""
        return np.column_stack([z[index[:, 0]] for index in self.index])
