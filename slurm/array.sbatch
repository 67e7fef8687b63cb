#!/usr/bin/env bash
# A job array, for sweeps and for sharded work. Each task has one node, starts a rank per GPU, and requeues by itself.
#
#   sbatch --array=0-2 slurm/array.sbatch train_ddpm.py --config demo --seed {task} --run-dir runs/seeds/{task}
#   sbatch --array=0-2 slurm/array.sbatch --sweep lrs.txt train_ddpm.py --config demo --run-dir runs/lrs/{task}
#
# In the flags, {task} becomes the task's number and {tasks} the size of the array. With --sweep, task i also gets the
# flags on line i of the file, counted from 0 without blank lines and comments. Quotes work there; nothing is evaluated.
#
# Options on sbatch's command line overrule these. GPUs and CPUs have no default here: SLURM has several ways to ask for
# each, and one written below would clash with the others.
#SBATCH --job-name=quintet
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
fail() { echo "error: $*" >&2; exit 2; }
task=${SLURM_ARRAY_TASK_ID:-}
[[ -n $task ]] || fail "this is a job array: submit it with sbatch --array=0-N"

sweep=
if [[ ${1:-} == --sweep ]]; then
    [[ -f ${2:-} ]] || fail "--sweep needs a file with one line of flags for each task"
    sweep=$2
    shift 2
fi
script=${1:?usage: sbatch --array=0-N [options] slurm/array.sbatch [--sweep FILE] SCRIPT [flags]}

words=("$@")
if [[ -n $sweep ]]; then
    line=$(sed -e $'1s/^\xef\xbb\xbf//' -e 's/\r$//' -e '/^[[:space:]]*\(#\|$\)/d' -- "$sweep" | sed -n "$((task + 1))p")
    [[ -n $line ]] || fail "$sweep has no line for task $task (tasks count from 0)"
    split=$(xargs printf '%s\n' <<<"$line") || fail "$sweep: the line for task $task has an unmatched quote"
    mapfile -t -O "${#words[@]}" words <<<"$split"
fi
words=("${words[@]//\{task\}/$task}")
words=("${words[@]//\{tasks\}/$SLURM_ARRAY_TASK_COUNT}")
[[ ${SLURM_GPUS_ON_NODE:-0} != 0 ]] || echo "warning: this job has no GPU; ask for some with --gpus-per-node" >&2

# $0 is a copy in SLURM's spool, so the project is found from the script, or from where sbatch was run.
python=$(command -v "$(dirname -- "$script")/.venv/bin/python" .venv/bin/python python python3 | sed -n 1p)

# SIGUSR1 would kill a Python that is still importing torch. Blocked, it waits for the script's handler.
hold='import os, signal as s, sys; s.pthread_sigmask(s.SIG_BLOCK, {s.SIGUSR1, s.SIGUSR2}); os.execv(sys.argv[1], sys.argv[1:])'

[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # not inherited in 22.05
exec srun "$python" -c "$hold" "$python" "${words[@]}"
