"""GIFS (Ye et al. 2022): networks, their training samples, mesh extraction and scores.

The paper is grid_net.py on network.py, samples.py, and extraction.py with cubes.py and labelling.py. Our own networks
are nearest_net.py with neighbourhoods.py, and scan_net.py with surroundings.py, tiles.py and polish.py.
"""
