"""COMBINER: its network, posteriors, relative entropy coding, encoder and decoder."""
