"""Failing together, sending rows to other ranks, and reductions. All is collective."""

import math
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from gpmpi.arrays import Floats, Ints, starts

type Comm = MPI.Intracomm


@contextmanager
def together(comm: Comm) -> Iterator[None]:
    """Run a block that does not communicate; if it raises on any rank, raise on all.

    Every rank gets the error of the lowest rank that had one.
    """
    error: Exception | None = None
    try:
        yield
    except Exception as caught:
        error = caught
    first = comm.allreduce(comm.size if error is None else comm.rank, MPI.MIN)
    if first == comm.size:
        return
    shared = comm.bcast(_portable(error) if comm.rank == first else None, root=first)
    if error is not None and comm.rank == first:
        raise error  # The original, with its traceback.
    raise shared


def _portable(error: Exception | None) -> Exception:
    """Return a copy of the error that can be sent to other ranks, or else one with its text."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


@dataclass
class Traffic:
    """Messages and bytes that this process has sent to other ranks through routes.

    Ghosts travel through PETSc, whose own log counts them.
    """

    messages: int = 0
    bytes: int = 0


traffic = Traffic()


class Route:
    """A plan for sending row i of an array to rank ``destinations[i]``, and for answering.

    Rows arrive grouped by sender, in the order in which they were sent. Each exchange is an
    all-to-all, which suits redistribution. For repeated exchanges with neighbours, use ``Ghosts``.
    """

    def __init__(self, comm: Comm, destinations: NDArray[np.integer]) -> None:
        self.comm = comm
        self._order = np.argsort(destinations, kind="stable")
        self._sent = np.bincount(destinations, minlength=comm.size).astype(np.int64)
        self._received = np.empty_like(self._sent)
        comm.Alltoall(self._sent, self._received)

    @property
    def senders(self) -> Ints:
        """The rank that each arriving row comes from."""
        return np.repeat(np.arange(self.comm.size), self._received)

    def send[T: np.generic](self, rows: NDArray[T]) -> NDArray[T]:
        """Send a row for each destination, and return the rows that arrive here."""
        return self._exchange(rows[self._order], self._sent, self._received)

    def answer[T: np.generic](self, rows: NDArray[T]) -> NDArray[T]:
        """Send back a row for each that arrived, and return the answers to this rank's rows."""
        answers = self._exchange(np.ascontiguousarray(rows), self._received, self._sent)
        result = np.empty_like(answers)
        result[self._order] = answers
        return result

    def _exchange(self, rows: NDArray[Any], outgoing: Ints, incoming: Ints) -> NDArray[Any]:
        """Send ``outgoing[r]`` rows to each rank r, and return the ``incoming[r]`` from each."""
        if self.comm.size == 1:
            return rows
        result = np.empty((incoming.sum(), *rows.shape[1:]), rows.dtype)
        width = rows.itemsize * math.prod(rows.shape[1:])
        row = MPI.BYTE.Create_contiguous(width).Commit()
        source = [rows, (outgoing, starts(outgoing)[:-1]), row]
        target = [result, (incoming, starts(incoming)[:-1]), row]
        self.comm.Alltoallv(source, target)
        row.Free()
        to_itself = outgoing[self.comm.rank]
        traffic.messages += int(np.count_nonzero(outgoing)) - int(to_itself > 0)
        traffic.bytes += width * int(outgoing.sum() - to_itself)
        return result


def offsets(comm: Comm, count: int) -> Ints:
    """Return where each rank's ``count`` items start in the global numbering, then the total."""
    return starts(np.array(comm.allgather(count)))


def total(comm: Comm, values: NDArray[np.number]) -> Floats:
    """Return the entrywise sum over ranks."""
    result = np.array(values, np.float64)
    if comm.size > 1:
        comm.Allreduce(MPI.IN_PLACE, result)
    return result


def largest(comm: Comm, values: Floats) -> float:
    """Return the largest of all ranks' values, or minus infinity if there are none."""
    return comm.allreduce(float(values.max(initial=-np.inf)), MPI.MAX)


def mean(comm: Comm, values: Floats) -> float:
    """Return the mean of all ranks' values, or 0 if there are none."""
    added, count = total(comm, np.array([values.sum(), values.size]))
    return float(added / max(count, 1))


def rms(comm: Comm, values: Floats) -> float:
    """Return the root mean square of all ranks' values, or 0 if there are none."""
    with np.errstate(over="ignore"):
        return float(np.sqrt(mean(comm, np.square(values))))


def anywhere(comm: Comm, flag: bool | np.bool_) -> bool:
    """Tell whether the flag is set on any rank."""
    return bool(comm.allreduce(bool(flag), MPI.LOR))


def share(comm: Comm, count: int) -> slice:
    """Return this rank's part of ``count`` items dealt out in equal runs. Not collective."""
    return slice(count * comm.rank // comm.size, count * (comm.rank + 1) // comm.size)
