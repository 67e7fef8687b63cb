"""The files of train_holo.py: photos to train on, and phase maps."""
