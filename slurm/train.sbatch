#!/usr/bin/env bash
# Run a script with a task per GPU, on any number of nodes. Shortly before the time limit it saves and requeues itself.
#
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-gpu=8 slurm/train.sbatch train_ddpm.py --config cifar10 --data-dir d
#
# Options on sbatch's command line overrule these. GPUs and CPUs have no default here: SLURM has several ways to ask for
# each, and one written below would clash with the others.
#SBATCH --job-name=quintet
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
script=${1:?usage: sbatch [options] slurm/train.sbatch SCRIPT [flags]}
[[ ${SLURM_GPUS_ON_NODE:-0} != 0 ]] || echo "warning: this job has no GPU; ask for some with --gpus-per-node" >&2

# $0 is a copy in SLURM's spool, so the project is found from the script, or from where sbatch was run.
python=$(command -v "$(dirname -- "$script")/.venv/bin/python" .venv/bin/python python python3 | sed -n 1p)

# SIGUSR1 would kill a Python that is still importing torch. Blocked, it waits for the script's handler.
hold='import os, signal as s, sys; s.pthread_sigmask(s.SIG_BLOCK, {s.SIGUSR1, s.SIGUSR2}); os.execv(sys.argv[1], sys.argv[1:])'

tasks=()
if [[ -z ${SLURM_NTASKS:-}${SLURM_NTASKS_PER_NODE:-} ]]; then # no count was asked for
    gpus=$((${SLURM_GPUS_ON_NODE:-0} > 1 ? SLURM_GPUS_ON_NODE : 1))
    tasks=(--ntasks=$((gpus * SLURM_JOB_NUM_NODES)) --ntasks-per-node="$gpus")
    if ((SLURM_CPUS_ON_NODE < gpus)); then
        echo "warning: $gpus ranks share $SLURM_CPUS_ON_NODE CPUs; ask for more with --cpus-per-gpu" >&2
        tasks+=(--overcommit)
    fi
    SLURM_CPUS_PER_TASK=$((SLURM_CPUS_ON_NODE > gpus ? SLURM_CPUS_ON_NODE / gpus : 1))
    unset SLURM_CPUS_PER_GPU
fi
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || export SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # not inherited in 22.05

# exec, so that a signal to the batch shell reaches the tasks too.
exec srun --kill-on-bad-exit=1 "${tasks[@]}" "$python" -c "$hold" "$python" "$@"
