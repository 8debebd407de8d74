"""A million points on two ranks by default settings, beside DOLFINx P2 of that size on one core.

./run bench python benchmarks/million.py
"""

from common import ROOT, SERIES, job, record, run


def main():
    run(SERIES, 1, "points.count=31000")  # Compiles.
    ours = run(SERIES, 2, "points.count=1000000")
    script = ROOT / "benchmarks" / "finite_elements.py"
    theirs = min(
        (job(1, script, 2, 500, solver) for solver in ("cholmod", "hypre")),
        key=lambda r: r["seconds"],
    )
    core_seconds = 2 * ours["seconds"]["solve"]
    print(
        f"gpmpi: RMS error {ours['errors']['u']['rms']:.1e}, {core_seconds:.0f} core-seconds, "
        f"{sum(ours['peak_memory_mb']) / 1e3:.1f} GB\n"
        f"DOLFINx P2 ({theirs['solver']}): RMS error {theirs['error']:.1e}, "
        f"{theirs['seconds']:.1f} core-seconds\n"
        f"ratio {core_seconds / theirs['seconds']:.1f}"
    )
    record("million", {"gpmpi": ours, "dolfinx": theirs})


if __name__ == "__main__":
    main()
