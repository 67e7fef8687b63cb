"""COMBINER (Guo et al., arXiv 2305.19185): its network, posteriors, relative entropy coding, encoder and decoder.

The paper is network.py, posteriors.py, blocks.py, candidates.py, encoder.py and decoder.py. recombiner.py and
sharing.py are from its successor, and linear.py is our baseline.
"""
