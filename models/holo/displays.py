"""The made-up displays that a network is trained on if it is to serve many, and whether a real one is like them.

Only ratios matter to a hologram: not the wavelength, pitch and distance apart, but the walk-off that they give
together, as a share of the SLM's side.
"""

import math
from dataclasses import replace

import torch

from models.holo.optics import Optics
from models.holo.propagator import smooth_size

WAVELENGTHS = (440, 660)  # nm
PITCHES = (3.5, 12)  # micrometres
ROI_SHARES = (0.72, 0.94)  # of each side of the SLM, before that is rounded up to suit the FFT
ROUNDED_SHARES = (0.69, 0.92)
WALK_OFFS = (0.9, 1.8)  # over the SLM's shorter side
FILTERED = 0.2  # the share of the displays that have a Fourier filter
APERTURES = (0.5, 1.0)
FILTERED_WALK_OFFS = (0.1, 1.8)  # the filter takes the unwanted light, so the picture may be nearer


def random_display(roi: tuple[int, ...], rng: torch.Generator) -> Optics:
    """A display for pictures of this size."""

    def between(limits: tuple[float, float]) -> float:
        return limits[0] + (limits[1] - limits[0]) * float(torch.rand((), generator=rng))

    slm = tuple(smooth_size(math.ceil(side / between(ROI_SHARES))) for side in roi)
    pitch = between(PITCHES)
    optics = Optics(between(WAVELENGTHS), (pitch, pitch), slm=slm, roi=roi)
    if between((0, 1)) > FILTERED:
        return replace(optics, distance=between(WALK_OFFS) * optics.matched_distance)
    radius = between(APERTURES)
    distance = between(FILTERED_WALK_OFFS) * optics.matched_distance
    return replace(optics, distance=distance, aperture=(radius, radius, 0, 0))


def unlike_training(optics: Optics) -> list[str]:
    """Each way in which this display lies outside the made-up ones, in words."""
    remarks = []
    least, most = (share * optics.matched_distance for share in (FILTERED_WALK_OFFS if optics.aperture else WALK_OFFS))
    if not least <= abs(optics.distance) <= most:
        remarks.append(f"a --distance from {least:.3g} to {most:.3g} cm on this SLM")
    shares = [inner / side for inner, side in zip(optics.roi, optics.slm, strict=True)]
    if not all(ROUNDED_SHARES[0] <= share <= ROUNDED_SHARES[1] for share in shares):
        remarks.append("a --roi of {:.0%} to {:.0%} of each side".format(*ROUNDED_SHARES))
    radii, centre = optics.aperture[:2], optics.aperture[2:]
    if any(centre) or min(radii, default=1) < APERTURES[0]:
        remarks.append(f"a centred --aperture of at least {APERTURES[0]}")
    if optics.dc_stop:
        remarks.append("no --dc-stop")
    if not (optics.padding and optics.band_limit):
        remarks.append("--padding and --band-limit")
    return remarks
