#!/bin/bash
# One solve. From the project's root:  sbatch jobs/solve.sbatch configs/elliptic.toml --out elliptic.h5
#SBATCH --job-name=gpmpi-solve
#SBATCH --ntasks=2
#SBATCH --time=00:10:00
set -euo pipefail

./run gpmpi compile  # Once, and not on every rank.
./run srun --mpi=pmi2 gpmpi run "$@"
