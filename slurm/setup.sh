# shellcheck shell=bash
# What the wrappers share. Each sets $script and $here, reads this file, and ends with `start`.

fail() { echo "error: $*" >&2; exit 2; }
warn() { echo "warning: $*" >&2; }

job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
job_field() { scontrol show job "$job" | tr ' ' '\n' | sed -n "s|^$1=||p" | sed -n 1p; }

# A job that is submitted from inside `srun --pty bash` inherits that shell's variables, which srun takes for requests.
if [[ -n ${SLURM_PTY_PORT:-}${SLURM_STEP_ID:-} ]]; then
    unset "${!SLURM_PTY_@}" "${!SLURM_STEP@}" "${!SLURM_CPU_BIND@}" "${!SLURM_MEM_PER_@}" SLURM_DISTRIBUTION
    unset SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK
    unset SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GRES
    tasks=$(job_field NumTasks) || tasks=
    cpus=$(job_field CPUs/Task) || cpus=
    ((${tasks:-0} <= SLURM_JOB_NUM_NODES)) || export SLURM_NTASKS=$tasks
    ((${cpus:-0} <= 1)) || export SLURM_CPUS_PER_TASK=$cpus
fi

[[ ${SLURM_GPUS_ON_NODE:-0} != 0 ]] || warn "this job has no GPU; ask for some with --gpus-per-node"

# The site's settings. Module scripts seldom survive `set -eu`.
python=
container=()
srun_options=()
freeze_code=yes
site=${QUINTET_SITE:-$here/site.sh}
[[ -z ${QUINTET_SITE:-} || -f $site ]] || fail "QUINTET_SITE names $site, which does not exist"
set +eu
# shellcheck source=slurm/site.sh
[[ ! -f $site ]] || source "$site"
set -eu

may_be_in_container=$((${#container[@]} + ${#srun_options[@]} > 0))
if [[ -z $python ]] && ((${#container[@]})); then
    python=python
elif [[ -z $python ]]; then
    python=$(command -v "$(dirname -- "$script")/.venv/bin/python" .venv/bin/python python python3 | sed -n 1p) ||
        fail "there is no Python here: load one in $site"
fi

# From here on $script is the job's own copy, which a requeue finds as it was.
# shellcheck source=slurm/freeze.sh
source "$here/freeze.sh"
folder=$(job_folder "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}")
if [[ $freeze_code == yes && (-f $script || -d $folder/code) ]]; then
    root=$(code_root "$script")
    if freeze "$script" "$folder"; then
        script=$(absolute "$script")
        script=$folder/code/${script#"$root"/}
        QUINTET_COMMIT=$(<"$folder/code/.commit")
        export QUINTET_COMMIT
        [[ ! -f $root/common/launch.py ]] || export PYTHONPATH=$folder/code${PYTHONPATH:+:$PYTHONPATH}
    else
        warn "cannot copy the code to $folder, so a requeue will run it as it is then"
    fi
fi

# A container seldom has scontrol, so the script asks through a file, and this requeues from outside.
requeue_on_request() {
    trap '' TERM INT USR1 USR2
    while kill -0 $$ 2>/dev/null; do
        sleep 1
        ls -- "$folder" >/dev/null # gets past NFS's cache of missing files
        [[ -s $QUINTET_REQUEUE_REQUEST ]] || continue
        when=$(<"$QUINTET_REQUEUE_REQUEST")
        if [[ $when == always || ($(job_field JobState) == RUNNING && $(job_field PreemptTime) == [0-9]*) ]]; then
            echo "Job $job requeues." >&2
            scontrol requeue "$job" || echo "SLURM did not requeue it. Submit the same command again to go on." >&2
        fi
        rm -f -- "$QUINTET_REQUEUE_REQUEST"
    done
}

# SIGUSR1 would kill a Python that is still importing torch. Blocked, it waits for the script's handler.
hold='import os, signal as s, sys; s.pthread_sigmask(s.SIG_BLOCK, {s.SIGUSR1, s.SIGUSR2}); os.execvp(sys.argv[1], sys.argv[1:])'
run_python=("${container[@]}" "$python" -c "$hold" "$python")

# start SRUN_ARGUMENTS...: become srun, so that a signal to the batch shell reaches the tasks too.
start() {
    if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
        export SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # SLURM 22.05 reads only the second
    fi
    # From SLURM 23.11 on this says the CPUs of a task again, and srun dies if the two differ.
    SLURM_TRES_PER_TASK=$(tr , '\n' <<<"${SLURM_TRES_PER_TASK:-}" | sed '/^cpu[=:]/d' | paste -sd,)
    [[ -n $SLURM_TRES_PER_TASK ]] || unset SLURM_TRES_PER_TASK

    if ((may_be_in_container)) && mkdir -p -- "$folder"; then
        export QUINTET_REQUEUE_REQUEST=$folder/requeue-$job
        rm -f -- "$QUINTET_REQUEUE_REQUEST"
        requeue_on_request &
    fi
    exec srun "${srun_options[@]}" "$@"
}
