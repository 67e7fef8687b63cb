# shellcheck shell=bash
# A job's own copy of the code, so that edits made while it waits or runs never reach it.

# job_folder ID: where a job, or a whole array, keeps its files. Clusters that share a disk may repeat each other's ids.
job_folder() { echo "$PWD/runs/slurm/${SLURM_CLUSTER_NAME:-cluster}-$1"; }

# code_root SCRIPT: the checkout of Quintet that the script lies in, or else the script's folder.
code_root() {
    local own folder
    own=$(cd -- "$(dirname -- "$1")" && pwd -P)
    folder=$own
    while [[ -n $folder && ! -f $folder/common/launch.py ]]; do folder=${folder%/*}; done
    echo "${folder:-$own}"
}

# copy_code FROM TO SCRIPT: copy the Python files, and link all else, so that paths relative to a module still work.
copy_code() {
    local from=$1 to=$2 script=$3 entry sources=() others=() inside
    mkdir -p -- "$to" || return
    for entry in "$from"/*; do
        inside=("$entry"/*.py)
        if [[ ! -e $entry || $entry == */__pycache__ ]]; then
            continue
        elif [[ -f $entry && $entry == *.py ]]; then
            sources+=("$entry")
        elif [[ -d $entry && (-e ${inside[0]} || $entry == */src || $script == "$entry"/*) ]]; then
            copy_code "$entry" "$to/${entry##*/}" "$script" || return
        else
            others+=("$entry")
        fi
    done
    ((${#sources[@]} == 0)) || cp -p -- "${sources[@]}" "$to" || return
    ((${#others[@]} == 0)) || ln -s -- "${others[@]}" "$to"
}

# freeze SCRIPT FOLDER: make FOLDER/code, unless it is there. The tasks of an array may race.
freeze() {
    local root draft
    [[ ! -d $2/code ]] || return 0
    root=$(code_root "$1")
    mkdir -p -- "$2" && draft=$(mktemp -d -- "$2/draft.XXXXXX") || return
    copy_code "$root" "$draft/code" "$(absolute "$1")" || return
    git -C "$root" describe --always --dirty --abbrev=40 --exclude='*' >"$draft/code/.commit" 2>/dev/null || true
    mv -T -- "$draft/code" "$2/code" 2>/dev/null || true # it fails if another task was first
    rm -rf -- "$draft"
    [[ -d $2/code ]]
}

absolute() { echo "$(cd -- "$(dirname -- "$1")" && pwd -P)/$(basename -- "$1")"; }
