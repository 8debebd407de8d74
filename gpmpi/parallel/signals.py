"""Keeping SIGTERM, which is SLURM's warning, away from libraries that cannot bear it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def sigterm_deferred() -> Iterator[None]:
    """Hold SIGTERM back until the block ends. Threads that start in the block never receive it.

    METIS takes the signal for an error of its own and jumps out of its work. MUMPS does not look at
    its status, and aborts or hangs on the unfinished ordering. METIS also puts the earlier handler
    back for one use only, so that is installed again here.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        handler = signal.getsignal(signal.SIGTERM)
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
