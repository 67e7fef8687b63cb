import torch

from data.holo.photos import Fit, amplitude_of, find_photos
from models.holo.optics import Optics
from models.holo.propagator import unit_field
from models.holo.scores import score

DEMO = Optics(distance=2, slm=(128, 128), roi=(104, 104))
SMALL = Optics(distance=0.7, slm=(43, 54), roi=(34, 45))  # no side suits a network's strides
PHOTOS = find_photos(None)["val"]


def targets(optics, files=PHOTOS):
    """(N, 1, *roi), in green."""
    return amplitude_of(torch.stack([Fit(optics.roi, channels="g").pixels(file) for file in files]))


def mean_psnr(phases, target, propagator):
    amplitudes = propagator(unit_field(phases)).abs()
    return sum(score(*pair)["psnr_amp"] for pair in zip(amplitudes, target, strict=True)) / len(target)
