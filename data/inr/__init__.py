"""The files of run_inr_compress.py: bitstreams, priors, pictures, other codecs and reports."""
