"""Holograms: optics, classical methods, networks and scores."""
