"""Small data sets, written as users have them."""

import shutil

import numpy as np
from PIL import Image

from common.world import World
from data.gifs.procedural import procedural_shape
from data.gvs.street_files import Streets, write_streets
from data.meshes import write_mesh


def noise_images(count, *shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), dtype=np.uint8)


def write_photos(folder, count=30, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(noise_images(count, 12, 10, 3, seed=seed)):
        Image.fromarray(pixels).save(folder / f"{index:03d}.png")
    return folder


def write_meshes(folder, count=10, seed=0):
    for index in range(count):
        write_mesh(folder / f"{index:03d}.ply", procedural_shape(f"{seed}-{index}"))
    return folder


def write_street_scenes(folder, count=5, seed=0):
    """Another seed gives pictures of another size."""
    shutil.rmtree(folder, ignore_errors=True)
    write_streets(folder, Streets(count, 2, 12 + 12 * seed, 16 + 16 * seed), World())
    return folder
