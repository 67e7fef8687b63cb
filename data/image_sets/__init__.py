"""Data sets of small images: recognising their layouts, reading them, and caching them decoded."""
