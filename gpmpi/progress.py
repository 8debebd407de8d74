"""What a solve says as it goes."""

import logging

logger = logging.getLogger("gpmpi")


class Progress:
    """Messages go to the "gpmpi" logger, from rank 0 alone."""

    def __init__(self, rank: int) -> None:
        self._speaks = rank == 0
        self._noted: set[str] = set()

    def say(self, message: str) -> None:
        if self._speaks:
            logger.info(message)

    def note(self, message: str) -> None:
        """Say, once, something that the user did not ask for and should know."""
        if self._speaks and message not in self._noted:
            self._noted.add(message)
            logger.warning(f"note: {message}")


QUIET = Progress(rank=-1)  # For solves that only serve another.
