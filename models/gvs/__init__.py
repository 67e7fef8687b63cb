"""Generative view synthesis (Habtegebrial et al. 2020): the networks, the multi-plane renderer and the scores.

The paper is uplifting.py (stage 1), generator.py with translation.py and discriminator.py (stage 2), and renderer.py
with warps.py. model.py joins them. The shipped model's own parts are surfaces.py, palette_generator.py and places.py.
"""
