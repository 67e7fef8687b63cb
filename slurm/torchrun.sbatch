#!/usr/bin/env bash
# Like train.sbatch, but with one torchrun per node, which starts a rank per GPU.
#
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-gpu=8 slurm/torchrun.sbatch train_ddpm.py --config cifar10 --data-dir d
#
# Options on sbatch's command line overrule these. GPUs and CPUs have no default here: SLURM has several ways to ask for
# each, and one written below would clash with the others.
#SBATCH --job-name=quintet
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
script=${1:?usage: sbatch [options] slurm/torchrun.sbatch SCRIPT [flags]}
[[ ${SLURM_GPUS_ON_NODE:-0} != 0 ]] || echo "warning: this job has no GPU; ask for some with --gpus-per-node" >&2

# $0 is a copy in SLURM's spool, so the project is found from the script, or from where sbatch was run.
python=$(command -v "$(dirname -- "$script")/.venv/bin/python" .venv/bin/python python python3 | sed -n 1p)

# torchrun would die of SIGUSR1, so it runs with it blocked. SLURM sends each rank a copy of its own.
hold='import os, signal as s, sys; s.pthread_sigmask(s.SIG_BLOCK, {s.SIGUSR1, s.SIGUSR2}); os.execv(sys.argv[1], sys.argv[1:])'

host=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)}
port=${MASTER_PORT:-$((10000 + (SLURM_JOB_ID * 7 + ${SLURM_RESTART_COUNT:-0}) % 10000))}
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # not inherited in 22.05

# Each node learns its number from srun, hence the inner shell; torchrun reads PET_* as its flags.
# shellcheck disable=SC2016
exec srun --kill-on-bad-exit=1 bash -c 'PET_NODE_RANK=$SLURM_NODEID exec "$@"' bash \
    "$python" -c "$hold" "$python" -m torch.distributed.run \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=$((${SLURM_GPUS_ON_NODE:-0} > 1 ? SLURM_GPUS_ON_NODE : 1)) \
    --master-addr="$host" --master-port="$port" "$@"
