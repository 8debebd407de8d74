"""What a solve says as it goes."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy

logger = logging.getLogger("gpmpi")

_REPORTS = 20  # Lines about a stepped run, in a log.
_BAR = "{percentage:3.0f}%|{bar}| t = {n:.4g}{postfix}, {remaining} left"

type Show = Callable[[float, int, int], None]  # Given the time, the steps and the points.


class Progress:
    """Messages go to the "gpmpi" logger, from rank 0 alone."""

    def __init__(self, rank: int) -> None:
        self._speaks = rank == 0
        self._narrates = self._speaks
        self._noted: set[str] = set()

    def notes_only(self) -> "Progress":
        """Return one for a solve within this one, which says nothing but its new notes."""
        inner = copy(self)
        inner._narrates = False
        return inner

    def say(self, message: str) -> None:
        if self._narrates:
            logger.info(message)

    def note(self, message: str) -> None:
        """Say, once, something that the user did not ask for and should know."""
        if self._speaks and message not in self._noted:
            self._noted.add(message)
            logger.warning(f"note: {message}")

    @contextmanager
    def through(self, end: float, start: float) -> Iterator[Show]:
        """Yield what shows how far a run has come: by a bar in a terminal, and else by lines."""
        reports = 0

        def report(time: float, steps: int, points: int) -> None:
            nonlocal reports
            if _REPORTS * time / end >= reports:
                reports = int(_REPORTS * time / end) + 1
                self.say(f"  t = {time:.6g} after {steps} steps, on {points:,} points")

        if not (self._narrates and logger.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
            yield report
            return
        from tqdm import tqdm

        with tqdm(total=end, initial=start, bar_format=_BAR, leave=False, miniters=0) as bar:

            def draw(time: float, steps: int, points: int) -> None:
                bar.set_postfix_str(f"{steps:,} steps, {points:,} points", refresh=False)
                bar.update(time - bar.n)

            yield draw


QUIET = Progress(rank=-1)  # For solves that only serve another.
