#!/usr/bin/env bash
# Like train.sbatch, but with one torchrun per node, which starts a rank per GPU. Nodes may have different numbers.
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
shift

# $0 is a copy in SLURM's spool, so look for the folder that this wrapper came from.
submitted=$(scontrol show job "$SLURM_JOB_ID" 2>/dev/null | sed -n 's|^ *Command=\(.*\)/[^/]*\.sbatch.*|\1|p' | sed -n 1p) || true
for here in "$submitted" "$(dirname -- "$0")" "$(dirname -- "$script")/slurm" slurm ""; do
    [[ ! -f $here/setup.sh || ! -f $here/freeze.sh ]] || break
done
[[ -n $here ]] || { echo "error: keep this wrapper in Quintet's slurm/ folder, beside setup.sh" >&2; exit 2; }
# shellcheck source=slurm/setup.sh
source "$here/setup.sh"

host=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)}
port=${MASTER_PORT:-$((10000 + (SLURM_JOB_ID * 7 + ${SLURM_RESTART_COUNT:-0}) % 10000))}

# Each node learns its number and its GPUs from srun, hence the inner shell; torchrun reads PET_* as its flags.
# torchrun runs with SIGUSR1 blocked, or it would die of it. SLURM sends each rank a copy of its own.
# shellcheck disable=SC2016
on_each_node='export PET_NODE_RANK=$SLURM_NODEID PET_NPROC_PER_NODE=$((${SLURM_GPUS_ON_NODE:-0} > 1 ? SLURM_GPUS_ON_NODE : 1))
exec "$@"'
start --kill-on-bad-exit=1 --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 bash -c "$on_each_node" bash \
    "${run_python[@]}" -m torch.distributed.run \
    --nnodes="$SLURM_JOB_NUM_NODES" --master-addr="$host" --master-port="$port" "$script" "$@"
