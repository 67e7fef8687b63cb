"""The files of train_gifs.py: data sets of shapes, their training samples, and users' scans."""
