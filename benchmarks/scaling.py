"""Strong scaling, weak scaling and growth with size, on a workstation or inside a SLURM job.

./run python benchmarks/scaling.py strong --points 250000 --ranks 1 2
./run python benchmarks/scaling.py weak --points 125000 --ranks 1 2
./run python benchmarks/scaling.py growth --points 62500 250000 1000000 --ranks 2

Figures and a plot go to benchmarks/results/.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from common import RESULTS, SERIES, job, oversubscribed, record

PHASES = ("partition", "ordering", "transfer", "factor", "products", "preconditioner", "krylov")


def measure(file, points):
    """Solve as one rank of a job, after a small solve that loads all code; print the figures."""
    from mpi4py import MPI
    from petsc4py import PETSc

    import gpmpi
    from gpmpi.parallel.collective import traffic
    from gpmpi.parallel.resources import peak_memory_mb

    comm, problem = MPI.COMM_WORLD, gpmpi.read_problem(file)
    gpmpi.solve(problem, points=1100, solver={"linear": "multigrid"})
    idle, traffic.messages, traffic.bytes = peak_memory_mb(), 0, 0
    PETSc.Log.begin()
    with PETSc.Log.Event("solve") as event:
        summary = gpmpi.solve(problem, points=points).summary
    petsc = event.getPerfInfo()
    summary["idle_memory_mb"] = comm.allgather(idle)
    # PETSc counts what a rank receives as well as what it sends.
    summary["messages"] = comm.allgather(traffic.messages + petsc["numMessages"] / 2)
    summary["bytes"] = comm.allgather(traffic.bytes + petsc["messageLength"] / 2)
    if comm.rank == 0:
        print(json.dumps(summary))


def memory(run):
    """Return each rank's peak above its idle size, in MB."""
    return np.subtract(run["peak_memory_mb"], run["idle_memory_mb"])


def report(kind, runs):
    first = runs[0]
    for run in runs:
        gain = first["seconds"]["solve"] / run["seconds"]["solve"]
        verdict = {
            "strong": f"speed-up {gain:.2f}",
            "weak": f"efficiency {gain:.0%}",
            "growth": "",
        }[kind]
        print(
            f"{run['points']:,} points on {run['ranks']} ranks: {run['seconds']['solve']:.1f} s",
            "(oversubscribed: the time means nothing)" if run["oversubscribed"] else verdict,
            "\n  " + ", ".join(f"{phase} {run['seconds'].get(phase, 0):.1f}" for phase in PHASES),
            f"\n  RMS error {run['errors']['u']['rms']:.2e}, iterations {run['krylov_iterations']}",
            f"\n  memory {sum(run['peak_memory_mb']):,.0f} MB in all, "
            f"{memory(run).max():,.0f} above idle on one rank",
            f"({memory(run).max() / memory(first).max():.3f} of the first run's)",
            f"\n  largest rank: {max(run['nonzeros']) / np.mean(run['nonzeros']):.3f} "
            "of the mean nonzeros,",
            f"{max(run['messages']):,.0f} messages, {max(run['bytes']) / 1e6:,.1f} MB sent",
        )
    if kind == "growth" and len(runs) > 1:
        sizes = np.log([run["points"] for run in runs])
        for name, values in (
            ("time", [r["seconds"]["solve"] for r in runs]),
            ("memory", [memory(r).sum() for r in runs]),
        ):
            print(f"{name} exponent {np.polyfit(sizes, np.log(values), 1)[0]:.2f}")


def plot(kind, runs, folder):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.6), layout="constrained")
    times, *others = figure.subplots(1, 4)
    labels = [f"{r['points']:,}\non {r['ranks']}{'*' * r['oversubscribed']}" for r in runs]
    bottom = np.zeros(len(runs))
    for phase in PHASES:
        seconds = [run["seconds"].get(phase, 0) for run in runs]
        times.bar(labels, seconds, bottom=bottom, label=phase)
        bottom += seconds
    times.set_title("Seconds")
    figure.legend(loc="outside left center")
    figures = {
        "MB above idle, largest rank": [memory(run).max() for run in runs],
        "Messages, largest rank": [max(run["messages"]) for run in runs],
        "MB sent, largest rank": [max(run["bytes"]) / 1e6 for run in runs],
    }
    for axes, (title, values) in zip(others, figures.items(), strict=True):
        axes.bar(labels, values)
        axes.set_title(title)
    figure.supxlabel(
        "Points and ranks" + " (* oversubscribed)" * any(run["oversubscribed"] for run in runs)
    )
    figure.savefig(folder / f"{kind}.png")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kind", choices=["strong", "weak", "growth", "measure"])
    parser.add_argument(
        "--points", type=int, nargs="+", required=True, help="for weak scaling, per rank"
    )
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--file", default=SERIES, help="a problem file with [exact]")
    parser.add_argument(
        "--launcher", default="mpiexec -n {}", help="such as 'srun --mpi=pmi2 -n {}'"
    )
    parser.add_argument(
        "--out", type=Path, default=RESULTS, help="the folder for the figures and the plot"
    )
    arguments = parser.parse_args()
    if arguments.kind == "measure":
        return measure(arguments.file, arguments.points[0])
    runs = []
    for points in arguments.points:
        for ranks in arguments.ranks:
            total = points * (ranks if arguments.kind == "weak" else 1)
            command = __file__, "measure", "--file", arguments.file, "--points", total
            runs.append(
                job(ranks, *command, launcher=arguments.launcher)
                | {"oversubscribed": oversubscribed(ranks)}
            )
    record(arguments.kind, runs, arguments.out)
    report(arguments.kind, runs)
    plot(arguments.kind, runs, arguments.out)


if __name__ == "__main__":
    main()
