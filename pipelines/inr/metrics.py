"""How near a decoded picture or signal is to its file."""

import io
from importlib.util import find_spec

import numpy as np
import torch
from PIL import Image

from common.errors import require
from data.inr.signals import Signal, in_8_bits, psnr

TITLES = {"psnr": "PSNR in dB", "ms_ssim": "MS-SSIM", "ssimulacra2": "SSIMULACRA 2"}
LEAST_SIDES = {"ms_ssim": 161, "ssimulacra2": 129}  # for all their scales
MOST_PIXELS = 2**24  # beyond which the two take too much memory


def scores(decoded: Signal, original: Signal) -> dict[str, float]:
    """By TITLES: PSNR, and for a picture of a fit size those by eye. SSIMULACRA 2 needs its package."""
    found = {"psnr": psnr(decoded, original)}
    size = original.samples.shape[1:]
    if original.kind != "picture" or original.samples[0].size > MOST_PIXELS:
        return found
    ours, theirs = (in_8_bits(picture.planes(ranges=original.ranges())) for picture in (decoded, original))
    if min(size) >= LEAST_SIDES["ms_ssim"]:
        found["ms_ssim"] = ms_ssim(ours, theirs)
    if min(size) >= LEAST_SIDES["ssimulacra2"] and find_spec("ssimulacra2"):
        found["ssimulacra2"] = ssimulacra2(ours, theirs)
    return found


def ms_ssim(decoded: np.ndarray, image: np.ndarray) -> float:
    """Of uint8 (3, H, W), as CompressAI computes it."""
    pair = (torch.tensor(planes, dtype=torch.float32)[None] for planes in (image, decoded))
    return float(require("pytorch_msssim", "pytorch-msssim").ms_ssim(*pair, data_range=255))


def ssimulacra2(decoded: np.ndarray, image: np.ndarray) -> float:
    """Of uint8 (3, H, W): 50 is a medium quality, 70 a high one, and 90 looks the same."""
    files = io.BytesIO(), io.BytesIO()
    for planes, file in zip((image, decoded), files, strict=True):
        Image.fromarray(planes.transpose(1, 2, 0)).save(file, "BMP")
    return float(require("ssimulacra2").compute_ssimulacra2(*files))
