#!/bin/bash
# One solve. From the project's root: sbatch jobs/solve.sbatch configs/elliptic.toml
#SBATCH --job-name=gpmpi
#SBATCH --ntasks=2
#SBATCH --time=00:10:00
set -euo pipefail

./run mpiexec -n "$SLURM_NTASKS" gpmpi run "$@"
