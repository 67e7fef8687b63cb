#!/usr/bin/env bash
# A job array, for sweeps and for sharded work. Each task has one node, starts a rank per GPU, and requeues by itself.
#
#   sbatch --array=0-2 slurm/array.sbatch train_ddpm.py --config demo --seed {task} --run-dir runs/seeds/{task}
#   sbatch --array=0-2 slurm/array.sbatch --sweep lrs.txt train_ddpm.py --config demo --run-dir runs/lrs/{task}
#
# In the flags, {task} becomes the task's number and {tasks} the size of the array. With --sweep, task i also gets the
# flags on line i of the file, counted from 0 without blank lines and comments. Quotes work there; nothing is evaluated.
# When part of an array is submitted again, {tasks} stays the size of the whole; --tasks N sets it by hand.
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
usage="usage: sbatch --array=0-N [options] slurm/array.sbatch [--sweep FILE] [--tasks N] SCRIPT [flags]"
sweep=
count=
while [[ ${1:-} == --sweep || ${1:-} == --tasks ]]; do
    if [[ $1 == --sweep ]]; then sweep=${2:?$usage}; else count=${2:?$usage}; fi
    shift 2
done
script=${1:?$usage}
script=${script//\{task\}/${SLURM_ARRAY_TASK_ID:-}}
shift

# $0 is a copy in SLURM's spool, so look for the folder that this wrapper came from.
submitted=$(scontrol show job "$SLURM_JOB_ID" 2>/dev/null | sed -n 's|^ *Command=\(.*\)/[^/]*\.sbatch.*|\1|p' | sed -n 1p) || true
for here in "$submitted" "$(dirname -- "$0")" "$(dirname -- "$script")/slurm" slurm ""; do
    [[ ! -f $here/setup.sh || ! -f $here/freeze.sh ]] || break
done
[[ -n $here ]] || { echo "error: keep this wrapper in Quintet's slurm/ folder, beside setup.sh" >&2; exit 2; }
# shellcheck source=slurm/setup.sh
source "$here/setup.sh"

task=${SLURM_ARRAY_TASK_ID:-}
[[ -n $task ]] || fail "this is a job array: submit it with sbatch --array=0-N"

words=("$@")
if [[ -n $sweep ]]; then
    kept=$folder/sweep # all tasks and requeues read the file as the first did
    [[ -f $sweep || -f $kept ]] || fail "--sweep needs a file with one line of flags for each task"
    if [[ ! -f $kept && -d $folder ]]; then cp -- "$sweep" "$kept.$task" && mv -- "$kept.$task" "$kept"; fi
    [[ -f $kept ]] || kept=$sweep
    line=$(sed -e $'1s/^\xef\xbb\xbf//' -e 's/\r$//' -e '/^[[:space:]]*\(#\|$\)/d' -- "$kept" | sed -n "$((task + 1))p")
    [[ -n $line ]] || fail "$sweep has no line for task $task (tasks count from 0)"
    split=$(xargs printf '%s\n' <<<"$line") || fail "$sweep: the line for task $task has an unmatched quote"
    mapfile -t -O "${#words[@]}" words <<<"$split"
fi

# SLURM counts only the tasks of this submission. So the size of the whole array is remembered, by its command.
if [[ ${words[*]} == *"{tasks}"* ]]; then
    record=$(job_folder "tasks-$(printf '%s\0' "${script##*/}" "$sweep" "$@" | sha256sum | cut -c1-16)")
    remembered=$(cat -- "$record" 2>/dev/null) || true
    last=${SLURM_ARRAY_TASK_MAX:-$((SLURM_ARRAY_TASK_COUNT - 1))}
    if [[ -n $count ]]; then
        [[ $count =~ ^[1-9][0-9]*$ && $count -gt $last ]] || fail "--tasks must be a number above $last, not $count"
    elif ((${remembered:-0} > last)); then
        count=$remembered
        ((SLURM_ARRAY_TASK_COUNT == count)) || warn "this is part of an earlier array of $count tasks; --tasks overrules that"
    elif ((SLURM_ARRAY_TASK_COUNT == last + 1)); then
        count=$SLURM_ARRAY_TASK_COUNT
    else
        fail "this array is not 0-N, so {tasks} is unknown: put --tasks N before the script"
    fi
    if mkdir -p -- "${record%/*}" && echo "$count" >"$record.$job"; then mv -- "$record.$job" "$record"; fi
fi
words=("${words[@]//\{task\}/$task}")
words=("${words[@]//\{tasks\}/$count}")

start "${run_python[@]}" "$script" "${words[@]}"
