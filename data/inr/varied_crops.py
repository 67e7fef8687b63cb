"""Crops that teach the most from a few photos: at several sizes, and seldom of a blank area."""

import numpy as np
import torch
from PIL import Image

FACTORS = (1, 1, 0.8, 0.62, 0.48, 0.36, 0.27)  # a shrunken photo is sharper, pixel for pixel; 1 counts twice
TRIES = 8
BUSY = 8  # grey levels between pixels two apart, on average. A crop with so much is always taken
BLANK_CHANCE = 0.15


def shrunken(image: Image.Image, tile: tuple[int, ...]) -> list[np.ndarray]:
    """The image as uint8 (3, H, W): whole, and at each of the FACTORS that leaves it two tiles each way."""
    room = min(image.height / tile[0], image.width / tile[1])
    factors = [factor for factor in FACTORS if factor == 1 or factor * room >= 2]
    sizes = [(round(image.width * factor), round(image.height * factor)) for factor in factors]
    return [np.asarray(image.resize(size, Image.Resampling.LANCZOS)).transpose(2, 0, 1) for size in sizes]


def varied_crop(sizes: list[np.ndarray], tile: tuple[int, ...], rng: torch.Generator) -> np.ndarray:
    """A random tile of one of the `sizes`. The blanker it is, the likelier another is drawn in its place."""
    for u_size, u_top, u_left, u_keep in torch.rand(TRIES, 4, generator=rng).tolist():
        pixels = sizes[int(u_size * len(sizes))]
        top = int(u_top * (pixels.shape[1] - tile[0] + 1))
        left = int(u_left * (pixels.shape[2] - tile[1] + 1))
        crop = pixels[:, top : top + tile[0], left : left + tile[1]]
        green = crop[1].astype(np.int16)
        if u_keep < BLANK_CHANCE + np.abs(green[2:] - green[:-2]).mean() / BUSY:
            break
    return crop
