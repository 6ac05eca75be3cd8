#!/usr/bin/env bash
# Accepts the nodes of its allocation, or fails. Its arguments go to mpx-bench check.
#
#   sbatch --nodes 4 --ntasks-per-node 8 gate.sbatch --duration 10m --min-busbw 10
#
# SLURM_MPI_TYPE names an interface that your MPI has. `srun --mpi=list` shows Slurm's.
#SBATCH --job-name=mpx-gate
#SBATCH --output=gate-%j.log
exec srun --mpi="${SLURM_MPI_TYPE:-pmix}" --distribution=block --kill-on-bad-exit \
  mpx-bench check --timeout 60 --expect-ranks "$SLURM_NTASKS" --expect-hosts "$SLURM_JOB_NUM_NODES" \
  -J "gate-$SLURM_JOB_ID.json" --report "gate-$SLURM_JOB_ID.html" "$@"
