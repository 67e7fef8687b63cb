# shellcheck shell=bash
# What your cluster needs. Each wrapper reads this file before it starts anything, or else the one that QUINTET_SITE names.

# Modules and environments:
# module load cuda/12.8 python/3.12

# The interpreter (default: that of the .venv beside the script or in the current folder, else the one on PATH):
# python=$HOME/envs/quintet/bin/python

# A container. It must see the folder that the job is submitted from.
# container=(apptainer exec --nv "$HOME/images/pytorch.sif")
# Or with Pyxis, and for any other option of srun:
# srun_options=(--container-image="$HOME/images/pytorch.sqsh" --container-mounts="$PWD:$PWD" --container-workdir="$PWD")

# The network that joins the nodes, if they have several:
# export NCCL_SOCKET_IFNAME=ib0 GLOO_SOCKET_IFNAME=ib0

# To run the code as it is at each start, not the job's copy of it:
# freeze_code=no
