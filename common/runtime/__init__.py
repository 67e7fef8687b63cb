"""The machinery under `Run`, `World` and `run_command`: ranks, signals, SLURM, memory, sharding, files and flags.

No script imports it.
"""
