"""A model of examples/train_flow.py in a notebook. It is sampled and scored by the diffusion pipeline.

from examples.train_flow import PARTS  # or your own copy's
from pipelines import flow

images = flow.load("runs/demo/flow", parts=PARTS).sample(16, label="7")  # uint8 (16, C, H, W)
"""

from pipelines.ddpm import Parts, Pipeline, load

__all__ = ["Parts", "Pipeline", "load"]
