"""PETSc's star forests, which move rows between neighbouring ranks only. All is collective.

A *root* is a row that a rank owns, and a *leaf* is another rank's copy of it. Importing this does
not start PETSc; the first forest does.

Destroying a forest is collective, but Python drops an object at a different moment on each rank.
So each communicator keeps its forests, and each new one destroys those that all ranks have
dropped. petsc4py's delayed destruction does much the same, but it cannot reach the forests of a
communicator that has been freed, each of which would then keep one of MPI's few contexts for good.
"""

import atexit
import math
import weakref
from functools import cache
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from gpmpi.parallel.collective import Comm
from gpmpi.parallel.launch import start_petsc


class _Keeper:
    """The PETSc objects behind one communicator's forests, in the same order on every rank."""

    def __init__(self, comm: Comm) -> None:
        # PETSc starts collectively over its world, which ranks outside ``comm`` would not join.
        is_world = comm.size == MPI.COMM_WORLD.size
        self._petsc = start_petsc(None if is_world else MPI.COMM_SELF)
        # Destroying PETSc's last object edits the attributes of its communicator. That must not be
        # the one whose attributes MPI is deleting when it calls ``close``.
        self._comm = comm.Dup()
        self._kept: list[tuple[weakref.ref[StarForest], Any]] = []
        atexit.register(self.close)

    def create(self, user: "StarForest") -> Any:
        """Return an empty PETSc.SF that lasts until every rank has dropped ``user``."""
        created = self._petsc.SF().create(self._comm)
        self._kept.append((weakref.ref(user), created))
        dropped = np.array([each() is None for each, _ in self._kept])
        self._comm.Allreduce(MPI.IN_PLACE, dropped, MPI.LAND)
        for k in np.flatnonzero(dropped)[::-1]:
            _, forest = self._kept.pop(k)
            forest.destroy()
        return created

    def close(self) -> None:
        """Destroy all the forests, as their communicator is freed or the program ends."""
        atexit.unregister(self.close)
        if MPI.Is_finalized():
            return
        for _, forest in self._kept:
            forest.destroy()
        self._comm.Free()


@cache
def _keeper_key() -> int:
    return MPI.Comm.Create_keyval(delete_fn=lambda comm, key, keeper: keeper.close())


def _keeper(comm: Comm) -> _Keeper:
    keeper = comm.Get_attr(_keeper_key())
    if not isinstance(keeper, _Keeper):
        keeper = _Keeper(comm)
        comm.Set_attr(_keeper_key(), keeper)
    return keeper


class StarForest:
    """Leaf i is a copy of row ``places[i]`` of rank ``owners[i]``; this rank owns ``roots`` rows.

    In each exchange, all ranks must give arrays of one dtype and trailing shape, even empty ones.
    Only making a forest involves ranks that are not neighbours.
    """

    def __init__(
        self, comm: Comm, roots: int, owners: NDArray[np.integer], places: NDArray[np.integer]
    ) -> None:
        self._forest = _keeper(comm).create(self)
        self._forest.setType("basic")  # Point-to-point messages.
        remote = np.empty((len(owners), 2), np.int32)
        remote[:, 0] = owners
        remote[:, 1] = places
        self._forest.setGraph(roots, None, remote.ravel())
        self._forest.setUp()

    def broadcast[T: np.generic](self, roots: NDArray[T], leaves: NDArray[T]) -> None:
        """Copy each root's row to its leaves. Both arrays must be C-contiguous."""
        width = roots.itemsize * math.prod(roots.shape[1:])
        if width == 0:
            return
        # A row is only bytes here. PETSc is quickest to recognise its own scalar type.
        is_scalar = width == MPI.DOUBLE.size
        row = MPI.DOUBLE if is_scalar else MPI.BYTE.Create_contiguous(width).Commit()
        self._forest.bcastBegin(row, roots, leaves, MPI.REPLACE)
        self._forest.bcastEnd(row, roots, leaves, MPI.REPLACE)
        if not is_scalar:
            row.Free()

    def add[T: np.generic](self, leaves: NDArray[T], roots: NDArray[T]) -> None:
        """Add each leaf's row to its root's, in place. Flags add by "or".

        PETSc waits for all messages and then adds them in the order of their senders' ranks, so
        rounding does not depend on which arrives first.
        """
        if roots.ndim > 1:  # MPI defines sums only of single numbers.
            for k in range(roots.shape[1]):
                self.add(leaves[:, k], roots[:, k])
            return
        unit, operation = _addition(roots.dtype)
        terms = np.ascontiguousarray(leaves)
        sums = np.ascontiguousarray(roots)
        self._forest.reduceBegin(unit, terms, sums, operation)
        self._forest.reduceEnd(unit, terms, sums, operation)
        if sums is not roots:
            roots[:] = sums

    def destroy(self) -> None:
        """Release the forest's memory at once, without waiting for the next forest to be made."""
        self._forest.destroy()


@cache
def _addition(dtype: np.dtype[Any]) -> tuple[MPI.Datatype, MPI.Op]:
    """Return MPI's predefined type for ``dtype``, and the operation that adds it."""
    if dtype == np.bool_:
        return MPI.UNSIGNED_CHAR, MPI.LOR
    return MPI.Datatype.fromcode(dtype.char), MPI.SUM
