"""Darcy's inverse problem on two ranks, with 50 posterior samples, beside the forward solve on the same points.

./run python benchmarks/darcy.py [POINTS] [OBSERVATIONS]
"""

import sys

import numpy as np
from common import RESULTS, ROOT, record, run


def main(points=40_000, observations=2000):
    RESULTS.mkdir(exist_ok=True)
    random, file = np.random.default_rng(0), ROOT / "configs" / "darcy.toml"
    at = random.random((observations, 2))
    heads = np.sin(np.pi * at).prod(axis=1) + random.normal(0, 1e-4, observations)
    np.savetxt(
        table := RESULTS / "darcy.csv", np.column_stack([at, heads]), delimiter=",", header="x,y,head", comments=""
    )
    both = f"points.count={points}", "kernel.family=matern"
    seen = f"observations=[{{file='{table}', column='head', of='u', noise=1e-4}}]"
    inverse = run(file, 2, *both, seen, "solver.samples=50", "solver.neighbours=10", "solver.supernode=8")
    forward = run(file, 2, *both, "observations=[]", "unknowns=['u']", "define.a=true_a", "exact={u='true_u'}")
    seconds = [each["seconds"]["solve"] for each in (inverse, forward)]
    print(
        f"{seconds[0]:.0f} s, {seconds[0] / seconds[1]:.1f} times the forward solve; "
        f"{sum(inverse['peak_memory_mb']) / 1e3:.1f} GB; RMS error in log a {inverse['errors']['a']['rms']:.1e}, "
        f"reported deviation {inverse['error_estimate']['a']:.1e}"
    )
    record("darcy", {"inverse": inverse, "forward": forward})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
