#!/usr/bin/env bash
#SBATCH --job-name=clustercal
#SBATCH --ntasks=16
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=2G
#SBATCH --time=12:00:00
#SBATCH --requeue
#
# From the folder that `clustercal init` made, with the environment active:
#     sbatch pipelines/slurm.sh pipelines/joint_cosmology.ini [section.name=value ...]
# Submit it again to go on after the time limit. docs/running.md says how many tasks pay.
set -euo pipefail

export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"
pipeline="$1"
shift

# `-m mpi4py` ends the job even if one rank fails before any clustercal module has been loaded.
mpirun -n "$SLURM_NTASKS" python -m mpi4py "$(command -v cosmosis)" --mpi "$pipeline" \
    -p runtime.resume=T "$@"
