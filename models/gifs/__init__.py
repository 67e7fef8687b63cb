"""GIFS: the two networks, their training samples, mesh extraction and scores."""
