"""The machinery under `Run`, `World` and `run_command`: ranks, signals, SLURM, files and flags.

No script imports it.
"""
