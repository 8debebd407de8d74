"""The time that a run spends in each of its phases."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gpmpi.parallel.collective import Comm


class Stopwatch:
    """Time in a nested phase counts for that phase alone."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._open: list[str] = []
        self._since = self._solve_began = time.perf_counter()

    def _charge(self) -> None:
        now = time.perf_counter()
        if self._open:
            self._seconds[self._open[-1]] += now - self._since
        self._since = now

    def enter(self, name: str) -> None:
        self._charge()
        self._open.append(name)

    def leave(self) -> None:
        self._charge()
        self._open.pop()

    def begin_solve(self) -> None:
        """Start the span that is reported as "solve", which covers all later phases."""
        self._solve_began = time.perf_counter()

    def slowest(self, comm: Comm) -> dict[str, float]:
        """Return each phase's seconds on the rank that took longest over it. Collective."""
        own = {**self._seconds, "solve": time.perf_counter() - self._solve_began}
        everyone = comm.allgather(own)
        return {name: max(each.get(name, 0.0) for each in everyone) for name in everyone[0]}


_running: ContextVar[Stopwatch | None] = ContextVar("stopwatch", default=None)


@contextmanager
def timed() -> Iterator[Stopwatch]:
    """Yield a stopwatch that gets the phases within the block, in place of any outer one."""
    stopwatch = Stopwatch()
    token = _running.set(stopwatch)
    try:
        yield stopwatch
    finally:
        _running.reset(token)


class phase:
    """Counts a block's time under ``name``, if a stopwatch is running.

    It is no generator, since each stage of a time step enters several.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._stopwatch = _running.get()

    def __enter__(self) -> None:
        if self._stopwatch is not None:
            self._stopwatch.enter(self._name)

    def __exit__(self, *_: object) -> None:
        if self._stopwatch is not None:
            self._stopwatch.leave()
