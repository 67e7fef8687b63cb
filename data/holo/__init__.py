"""The files of train_holo.py: photos, phase maps, checkpoints, reports, and the original's configs."""
