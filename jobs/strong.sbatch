#!/bin/bash
# Strong scaling: one problem on 1, 2, 4, ... ranks, up to the job's tasks.
# From the project's root:  sbatch --ntasks=64 --exclusive jobs/strong.sbatch [--points N] [--out FOLDER]
#SBATCH --job-name=gpmpi-strong
#SBATCH --ntasks=2
#SBATCH --time=00:30:00
set -euo pipefail

ranks=()
for ((n = 1; n <= SLURM_NTASKS; n *= 2)); do ranks+=("$n"); done

./run gpmpi compile
./run python benchmarks/scaling.py strong --points 250000 --ranks "${ranks[@]}" --launcher 'srun --mpi=pmi2 -n {}' "$@"
