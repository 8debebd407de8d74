"""gpmpi submit"""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from gpmpi.cli.pool import allocation, launcher_words
from gpmpi.errors import InputError
from gpmpi.inputs.problem_file import read_problem
from gpmpi.slurm import call, job_options, job_script

# Seconds. By default a stepped run pauses a tenth of its time limit early, within these bounds.
_LEAST_MARGIN = 15
_MOST_MARGIN = 300


def command(comm: Any, arguments: Namespace) -> None:
    """Submit a run to SLURM and keep its script, or with --dry-run only print the script."""
    problem = read_problem(arguments.file, arguments.set)
    file = Path(arguments.file)
    wanted = allocation(arguments, arguments.tasks or arguments.nodes or 1)
    out = arguments.out or f"{file.stem}.h5"
    if not Path(out).absolute().parent.is_dir():
        raise InputError(
            f"Cannot write {out}: its folder does not exist. Make it, or choose another --out."
        )
    run = [str(file.absolute()), f"--out={out}", *(f"--set={each}" for each in arguments.set)]
    if arguments.guess:
        run.append(f"--guess={Path(arguments.guess).absolute()}")
    if arguments.resume:
        run.append("--resume")
    margin = None
    if problem.time:
        margin = arguments.margin or min(_MOST_MARGIN, max(wanted.seconds // 10, _LEAST_MARGIN))
    options = job_options(file.stem, wanted, requeued=margin is not None)
    gpmpi = [sys.executable, "-m", "gpmpi"]
    script = job_script(options, launcher_words(arguments), gpmpi, run, margin)
    if arguments.dry_run:
        print(script, end="")
        return
    reply = call("sbatch", "--parsable", *options, text=script)
    job, _, _ = reply.partition(";")  # The cluster's name may follow.
    Path(f"slurm-{job}.sbatch").write_text(script, errors="surrogateescape")
    print(
        f"Submitted job {job}, from slurm-{job}.sbatch. It logs to slurm-{job}.out and writes {out}"
    )
