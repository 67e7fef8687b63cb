"""Small data sets, written as users have them."""

import shutil

import numpy as np
from PIL import ExifTags, Image, ImageDraw

from common.world import World
from data.gvs.street_files import Streets, write_streets
from data.made_up.shapes import procedural_shape
from data.meshes import write_mesh


def noise_images(count, *shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), dtype=np.uint8)


def write_photos(folder, count=30, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(noise_images(count, 12, 10, 3, seed=seed)):
        Image.fromarray(pixels).save(folder / f"{index:03d}.png")
    return folder


def write_classes(folder, count=10, seed=0):
    for index, name in enumerate(("cat", "dog")):
        write_photos(folder / name, count, seed=2 * seed + index)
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


def hard_images(side=128):
    """uint8 (3, side, side) pictures that are nothing like a photo."""
    rng, (down, across) = np.random.default_rng(0), np.mgrid[:side, :side]
    text, lines = Image.new("RGB", (side, side), "white"), Image.new("RGB", (side, side), "white")
    for top in range(0, side, 14):
        ImageDraw.Draw(text).text((2, top), "Sphinx of black quartz, judge my vow"[top % 9 :], "black")
    for colour in ("black", "red", "blue") * 3:
        ImageDraw.Draw(lines).line(rng.integers(side, size=4).tolist(), colour, width=1)
    corners = rng.integers(2, size=(side, side, 3)) * 255
    images = {
        "flat": np.full((side, side, 3), (250, 3, 77)),
        "saturated": corners[down // 27, across // 41],
        "noise": rng.integers(256, size=(side, side, 3)),
        "text": np.array(text),
        "lines": np.array(lines),
        "ramp": np.stack([down, across, side - 1 - down], axis=2) * 255 // side,
        "stripes": np.stack([across % 2 * 255] * 3, axis=2),
        "dot": np.stack([(np.hypot(down - 50, across - 37) < 3) * 255] * 3, axis=2),
    }
    return {name: image.astype(np.uint8).transpose(2, 0, 1) for name, image in images.items()}


def write_input(path, seed):
    """An input of the kind that its suffix and name stand for."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    if path.suffix == ".xyz":
        points = rng.normal(size=(300, 3))
        np.savetxt(path, points / np.linalg.norm(points, axis=1, keepdims=True))
    elif "map" in path.name:
        Image.fromarray(rng.integers(13, size=(12, 16), dtype=np.uint8)).save(path)
    else:
        Image.fromarray(noise_images(seed + 1, 16, 16, 3)[seed]).save(path)


def adobe_rgb_exif():
    """How a camera says Adobe RGB without a profile: an uncalibrated colour space, and the index R03."""
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    return exif


def write_words(folder, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    words = np.random.default_rng(seed).choice(["the", "cat", "dog", "sat", "ran", "née"], 600)
    (folder / "story.txt").write_text(" ".join(words))
    return folder
