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
shift

# $0 is a copy in SLURM's spool, so look for the folder that this wrapper came from.
submitted=$(scontrol show job "$SLURM_JOB_ID" 2>/dev/null | sed -n 's|^ *Command=\(.*\)/[^/]*\.sbatch.*|\1|p' | sed -n 1p) || true
for here in "$submitted" "$(dirname -- "$0")" "$(dirname -- "$script")/slurm" slurm ""; do
    [[ ! -f $here/setup.sh || ! -f $here/freeze.sh ]] || break
done
[[ -n $here ]] || { echo "error: keep this wrapper in Quintet's slurm/ folder, beside setup.sh" >&2; exit 2; }
# shellcheck source=slurm/setup.sh
source "$here/setup.sh"

tasks=()
if [[ -z ${SLURM_NTASKS:-}${SLURM_NTASKS_PER_NODE:-} ]]; then # no count was asked for
    if ((SLURM_JOB_NUM_NODES > 1)) && [[ -n ${SLURM_JOB_GPUS:-} && -z ${SLURM_GPUS_PER_NODE:-} ]]; then
        # With --gpus or --exclusive, the nodes may have got different numbers.
        counts=$(env -u SLURM_TRES_PER_TASK srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
            printenv SLURM_GPUS_ON_NODE | sort -u | paste -sd,) || true
        [[ $counts != *,* ]] ||
            fail "the nodes have different numbers of GPUs ($counts): use slurm/torchrun.sbatch, or --gpus-per-node"
    fi
    gpus=$((${SLURM_GPUS_ON_NODE:-0} > 1 ? SLURM_GPUS_ON_NODE : 1))
    tasks=(--ntasks=$((gpus * SLURM_JOB_NUM_NODES)) --ntasks-per-node="$gpus")

    # Those of the node with the fewest, from a list such as 64(x2),48.
    cpus=$(tr , '\n' <<<"${SLURM_JOB_CPUS_PER_NODE:-$SLURM_CPUS_ON_NODE}" | sed 's/(.*//' | sort -n | sed -n 1p)
    if ((cpus < gpus)); then
        warn "$gpus ranks share $cpus CPUs; ask for more with --cpus-per-gpu"
        tasks+=(--overcommit)
    elif ((${SLURM_CPUS_PER_TASK:-0} > cpus / gpus)); then
        warn "--cpus-per-task counts once for each node, so $gpus ranks share $cpus CPUs; see --cpus-per-gpu"
    fi
    SLURM_CPUS_PER_TASK=$((cpus > gpus ? cpus / gpus : 1))
    unset SLURM_CPUS_PER_GPU
fi

start --kill-on-bad-exit=1 "${tasks[@]}" "${run_python[@]}" "$script" "$@"
