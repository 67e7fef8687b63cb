"""Denoising diffusion probabilistic models (Ho, Jain and Abbeel, arXiv 2006.11239).

The paper is diffusion.py, unet.py, sampler.py and bound.py. The rest is for scores, post-hoc EMA and others' weights.
"""
