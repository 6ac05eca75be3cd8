#!/usr/bin/env bash
# Trains until it is done or gets SIGUSR1, and saves. Submit it again to resume, on any number of nodes.
#
#   sbatch --nodes 4 --ntasks-per-node 2 train.sbatch train.py CHECKPOINT
#
#SBATCH --job-name=mpx-train
#SBATCH --output=train-%j.log
#SBATCH --signal=USR1@120
exec srun --mpi="${SLURM_MPI_TYPE:-pmix}" --distribution=block --kill-on-bad-exit python "$@"
