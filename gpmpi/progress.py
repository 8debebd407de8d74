"""What a solve says as it goes, and the time that it spends in each phase."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from gpmpi.parallel.collective import Comm

logger = logging.getLogger("gpmpi")


class Progress:
    """Messages go to the "gpmpi" logger from rank 0. Time in a nested phase counts for that phase alone."""

    def __init__(self, rank: int) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.krylov_iterations: list[int] = []
        self._speaks, self._said = rank == 0, set[str]()
        self._phases: list[str] = []
        self._since = 0.0

    def say(self, message: str) -> None:
        if self._speaks:
            logger.info(message)

    def note(self, message: str) -> None:
        """Say, once, something that the user did not ask for and should know."""
        if self._speaks and message not in self._said:
            self._said.add(message)
            logger.warning(f"note: {message}")

    def _charge(self) -> None:
        now = time.perf_counter()
        if self._phases:
            self.seconds[self._phases[-1]] += now - self._since
        self._since = now

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._charge()
        self._phases.append(name)
        try:
            yield
        finally:
            self._charge()
            self._phases.pop()

    def slowest(self, comm: Comm) -> dict[str, float]:
        """Return each phase's seconds on the rank that took longest over it. Collective."""
        everyone = comm.allgather(dict(self.seconds))
        return {name: max(each.get(name, 0.0) for each in everyone) for name in everyone[0]}
