"""The files of run_inr_compress.py: the images that it reads, and the .inr format."""
