"""Where each pixel is in the street, as waves. A small generator can then draw windows in the right perspective."""

import math

import torch
from torch import Tensor

from models.gvs.warps import pixel_rays

WAVES = ((0, 3.0), (1, 3.0), (2, 3.0), (1, 1.0))  # an axis, and a wavelength in metres: about a storey, or a wheel
PLACE_CHANNELS = 1 + 2 * len(WAVES)
BLUR = 0.3  # the standard deviation of a pixel's footprint, in pixels


def encode_places(inverse_depth: Tensor, camera: Tensor) -> Tensor:
    """(B, H, W) per metre and intrinsics (B, 4), to (B, channels, H, W): nearness, and sines and cosines of x, y, z.

    A wave fades where one pixel spans much of it, as in mip-NeRF's encoding (Barron et al. 2021).
    """
    rays = pixel_rays(camera, inverse_depth.shape[1:])
    depth = 1 / inverse_depth[:, None].clamp(min=1e-3)
    points = torch.cat([rays * depth, depth], dim=1)  # (B, 3, H, W), in metres

    down, across = torch.gradient(points, dim=(2, 3))
    variance = BLUR**2 * (down.square() + across.square())
    channels = [depth[:, 0].rsqrt()]
    for axis, wavelength in WAVES:
        frequency = 2 * math.pi / wavelength
        phase = frequency * points[:, axis]
        fade = (-(frequency**2) * variance[:, axis] / 2).clamp(min=-20).exp()
        channels += [fade * phase.sin(), fade * phase.cos()]
    return torch.stack(channels, dim=1)
