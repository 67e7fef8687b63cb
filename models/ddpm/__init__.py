"""Denoising diffusion probabilistic models (Ho, Jain and Abbeel, arXiv 2006.11239)."""
