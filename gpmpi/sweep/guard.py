"""Run a command, and kill it with all its processes as soon as standard input closes.

A pipe closes however its other end dies, so no rank outlives the worker that started it.
"""

import os
import subprocess
import sys
import threading
from contextlib import suppress

import psutil


def _watch(killing: threading.Lock) -> None:
    while os.read(0, 1):
        pass
    with killing:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


if __name__ == "__main__":
    job = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    killing = threading.Lock()
    threading.Thread(target=_watch, args=[killing], daemon=True).start()
    status = job.wait()
    with killing:  # The launcher dies first, and leaving then would spare the ranks.
        sys.exit(status if status >= 0 else 128 - status)  # As a shell reports a signal.
