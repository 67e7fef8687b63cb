"""Generative view synthesis: the networks, the multi-plane renderer and the scores."""
