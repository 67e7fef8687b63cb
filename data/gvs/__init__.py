"""The files of train_gvs.py: street scenes, label and depth maps, and camera paths."""
