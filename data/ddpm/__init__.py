"""The files that only train_ddpm.py reads and writes."""
