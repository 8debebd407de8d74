"""The experiments of the method's papers, on one core. It prints their figures and draws them.

./run python benchmarks/papers.py [NAME...] [--out docs/figures]
"""

import argparse
import sys
from importlib import import_module
from pathlib import Path

from common import RESULTS, ROOT
from matplotlib.figure import Figure

sys.path += [str(ROOT / "tests"), str(ROOT / "examples")]
NAMES = ["elliptic", "nugget", "screening", "sparse", "burgers", "darcy", "learning"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "names",
        nargs="*",
        choices=NAMES,
        metavar="NAME",
        help=f"of {', '.join(NAMES)}; default: all",
    )
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    arguments.out.mkdir(exist_ok=True)
    for name in arguments.names or NAMES:
        print(f"## {name}", flush=True)
        import_module(f"figures.{name}").draw(figure := Figure(layout="constrained"))
        figure.savefig(arguments.out / f"{name}.png", dpi=80)


if __name__ == "__main__":
    main()
