#!/bin/bash
# A sweep on the cores of one node; for several nodes, run gpmpi sweep --slurm. Submitted again, it resumes.
# From the project's root:  sbatch jobs/sweep.sbatch configs/series.toml --vary points.count=1000,4000,16000
#SBATCH --job-name=gpmpi-sweep
#SBATCH --nodes=1
#SBATCH --cpus-per-task=2
#SBATCH --time=00:30:00
set -euo pipefail

./run gpmpi compile
./run gpmpi sweep "$@"
