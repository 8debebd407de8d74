"""The state of a solve, and where each functional sits in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpmpi.arrays import Flags, Floats, Indices, numbering
from gpmpi.gp.blocks import ABSENT
from gpmpi.gp.kernels import Functional
from gpmpi.parallel.collective import Comm, offsets


@dataclass(frozen=True)
class Layout:
    """The entries of z run point by point, and within a point by field and functional.

    ``index[k][i, f]`` is the local index of ``functionals[k][f]`` of field k at this rank's point
    i, or ABSENT. Functional 0 is the value, and a field's *support* is the points that have it.
    ``start`` is the global index of local index 0.
    """

    functionals: tuple[tuple[Functional, ...], ...]
    index: tuple[Indices, ...]
    size: int
    start: int

    @classmethod
    def of(
        cls, comm: Comm, functionals: tuple[tuple[Functional, ...], ...], present: Flags
    ) -> "Layout":
        """Number the true entries of ``present``, of shape (points, functionals). Collective."""
        size = int(present.sum())
        cuts = np.cumsum([len(each) for each in functionals])[:-1]
        index = tuple(map(np.ascontiguousarray, np.split(numbering(present), cuts, axis=1)))
        return cls(functionals, index, size, int(offsets(comm, size)[comm.rank]))

    @cached_property
    def value_index(self) -> Indices:
        """The local index of each value, or ABSENT: shape (points, fields)."""
        return np.column_stack([index[:, 0] for index in self.index])

    @cached_property
    def support(self) -> Flags:
        """Which points each field lives on: shape (points, fields)."""
        return self.value_index != ABSENT

    def global_index(self, field: int) -> Indices:
        index = self.index[field]
        return np.where(index == ABSENT, index, index + np.int32(self.start))

    def table(self, entries: Floats, field: int) -> Floats:
        """Return a field's entries by point and functional, with NaN where it has none."""
        return np.append(entries, np.nan)[self.index[field]]

    def entries(self, tables: Sequence[Floats]) -> Floats:
        """Return the entries, given arrays that broadcast to each field's table."""
        entries = np.empty(self.size + 1)  # The last takes what is absent.
        for index, table in zip(self.index, tables, strict=True):
            entries[index] = table
        return entries[:-1]

    def values(self, entries: Floats) -> Floats:
        """Return the fields' values, shape (..., points, fields), with 0 outside their supports."""
        return np.where(self.support, entries[..., self.value_index], 0.0)

    def of_values(self, values: Floats) -> Floats:
        """Return the entries that have these values, shape (points, fields), and are else 0."""
        entries = np.zeros(self.size + 1)  # The last takes what is absent.
        entries[self.value_index] = values
        return entries[:-1]


@dataclass(frozen=True)
class State:
    """All that a solve seeks, or a change of it.

    ``entries`` is this rank's part of z: the values and derivatives that the equations read at its
    points. Every rank has all the unknown ``constants``.
    """

    layout: Layout
    entries: Floats
    constants: Floats

    @cached_property
    def values(self) -> Floats:
        """Each field at this rank's points: shape (points, fields)."""
        return self.layout.values(self.entries)

    def shifted(self, offsets: Floats) -> "State":
        """Return the state with a constant added to each field."""
        entries = self.entries.copy()
        support = self.layout.support
        entries[self.layout.value_index[support]] = (self.values + offsets)[support]
        return State(self.layout, entries, self.constants)

    def __add__(self, other: "State") -> "State":
        return State(self.layout, self.entries + other.entries, self.constants + other.constants)

    def __sub__(self, other: "State") -> "State":
        return State(self.layout, self.entries - other.entries, self.constants - other.constants)

    def __mul__(self, factor: float) -> "State":
        return State(self.layout, self.entries * factor, self.constants * factor)
