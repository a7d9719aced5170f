#!/bin/bash
# Four sources and two builders, one on each host: sbatch run.sbatch RUN.toml
# The description needs no addresses, and has sources = 4 and builders = 2.
#SBATCH --job-name=evfab
#SBATCH --nodes=6
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=08:00:00
# The run ends in good order two minutes before the time limit.
#SBATCH --signal=TERM@120

set -eu
exec srun --cpu-bind=none evfab events --run "$1" --run-number "$SLURM_JOB_ID" --log-format json --json
