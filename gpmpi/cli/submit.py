"""gpmpi submit"""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from gpmpi.cli.pool import allocation, launcher_words
from gpmpi.errors import InputError
from gpmpi.inputs.problem_file import read_problem
from gpmpi.slurm import call, job_script


def command(comm: Any, arguments: Namespace) -> None:
    problem, file = read_problem(arguments.file, arguments.set), Path(arguments.file)
    wanted, out = allocation(arguments, arguments.tasks or arguments.nodes or 1), arguments.out or f"{file.stem}.h5"
    if not Path(out).absolute().parent.is_dir():
        raise InputError(f"Cannot write {out}: its folder does not exist. Make it, or choose another --out.")
    run = [str(file.absolute()), f"--out={out}", *(f"--set={each}" for each in arguments.set)]
    margin = arguments.margin or min(300, max(wanted.seconds // 10, 15)) if problem.time else None
    gpmpi = [sys.executable, "-m", "gpmpi"]
    script = job_script(
        file.stem, wanted, launcher_words(arguments), gpmpi, run + ["--resume"] * arguments.resume, margin
    )
    if arguments.dry_run:
        print(script, end="")
        return
    job = call("sbatch", "--parsable", text=script).partition(";")[0]
    Path(f"slurm-{job}.sbatch").write_text(script, errors="surrogateescape")
    print(f"Submitted job {job}, from slurm-{job}.sbatch. It logs to slurm-{job}.out and writes {out}")
