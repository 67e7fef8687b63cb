"""`./run quickstart`: a result from each shipped model, and a short training. It is not installed with the scripts."""
