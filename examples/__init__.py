"""Experiments that are not the five papers."""
