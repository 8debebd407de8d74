"""What this process has used."""

import resource
import sys


def peak_memory_mb() -> float:
    """Return the most memory that this process has held, in units of 10⁶ bytes."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and Linux KiB.
    return peak * unit / 1e6
