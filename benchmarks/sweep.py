"""A sweep of 12 points with two workers, beside one.

./run python benchmarks/sweep.py
"""

import subprocess
import sys
import tempfile
import time

from common import SERIES, record


def seconds(workers):
    options = (
        "--vary=points.seed=1,2,3,4",
        "--vary=points.count=10000,20000,40000",
        f"--workers={workers}",
    )
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "gpmpi", "sweep", SERIES, *options, "--out", folder], check=True
        )
        return time.perf_counter() - began


if __name__ == "__main__":
    subprocess.run([sys.executable, "-m", "gpmpi", "compile"], check=True)
    one, two = seconds(1), seconds(2)
    print(
        f"One worker {one:.1f} s, two {two:.1f} s: {one / two:.2f} times as quick, "
        "starting and stopping included"
    )
    record("sweep", {"one": one, "two": two})
