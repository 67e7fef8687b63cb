"""Neural holography (Peng et al. 2020): optics, classical methods, networks and scores.

The paper is optics.py, propagator.py, classical.py, and HoloNet in generators.py with unet.py. dprc.py, nhvc.py and
ccnn.py are later papers' networks. carrier.py and unrolled.py are our own.
"""
