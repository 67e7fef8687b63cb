"""Street scenes, label files, camera paths, and the files that train_gvs.py writes."""
