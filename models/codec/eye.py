"""How different two pictures look: the loss that tuning by eye lowers.

It is structural dissimilarity (Wang et al. 2004) at several scales, in JPEG XL's colour space XYB. The weights are the
largest of SSIMULACRA 2's (Sneyers 2022), so that score is no independent judge of it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CONES = ((0.30, 0.622, 0.078), (0.23, 0.692, 0.078), (0.243, 0.205, 0.552))  # L, M and S, from linear RGB
DARK = 0.0038  # the light that the eye adds to black
FLAT = 0.0009  # a variance that hides no error

# By scale, from the full size down: the weights of the mean and of the 4-norm, for brightness, red - green and blue.
WEIGHTS = (
    ((0, 8),),
    ((0, 7), (0, 1)),
    ((225, 19), (0, 2)),
    ((176, 24), (0, 2), (0, 9)),
)
DRIFT = (25, 10, 100)  # weights of each plane's error at a sixteenth of the size

EYE_WEIGHT = 1e-4  # over the gain squared. With it, a gain gives a file of about the same size for either aim.
SQUARED_ERROR_SHARE = 0.33  # of its usual weight, which keeps all else near to the photo too


def linear_light(pictures: Tensor) -> Tensor:
    """From sRGB, where black is 0 and white 1. It goes on smoothly beyond both."""
    curved = ((pictures.clamp(min=0.04045) + 0.055) / 1.055) ** 2.4
    return torch.where(pictures > 0.04045, curved, pictures / 12.92)


def opponents(light: Tensor) -> Tensor:
    """(B, 3, H, W) to brightness, red - green and blue - brightness."""
    cones = light.new_tensor(CONES) @ light.flatten(2)
    long, medium, short = ((cones + DARK).clamp(min=DARK / 4) ** (1 / 3)).view(light.shape).unbind(1)
    brightness = (long + medium) / 2
    return torch.stack([brightness, 7 * (long - medium), short - brightness], dim=1)


def local_variance(x: Tensor) -> Tensor:
    """In windows of 6 x 6 pixels, at every second one."""

    def mean(values: Tensor) -> Tensor:
        return F.avg_pool2d(F.avg_pool2d(values, 2), 3, stride=1, padding=1, count_include_pad=False)

    return mean(x * x) - mean(x).square()


def four_norm(x: Tensor) -> Tensor:
    """(B, C, H, W) to (B, C). The worst places count most."""
    return (x.square().square().mean((2, 3)) + 1e-20) ** 0.25


def eye_distance(originals: Tensor, decoded: Tensor) -> Tensor:
    """(B,), of sRGB pictures (B, 3, H, W) whose sides are multiples of 16. A usual AVIF has about 3."""
    lights = [linear_light(pictures) for pictures in (originals, decoded)]
    total = originals.new_zeros(len(originals))
    for weights in WEIGHTS:
        x, y = (opponents(light)[:, : len(weights)] for light in lights)
        unlike = local_variance(x - y) / (local_variance(x) + local_variance(y) + FLAT)  # 1 - SSIM
        of_mean, of_worst = x.new_tensor(weights).T
        total = total + unlike.mean((2, 3)) @ of_mean + four_norm(unlike) @ of_worst
        lights = [F.avg_pool2d(light, 2) for light in lights]
    x, y = map(opponents, lights)
    return total + four_norm(x - y) @ x.new_tensor(DRIFT)


def distortion_by_eye(x: Tensor, decoded: Tensor, gain: Tensor) -> Tensor:
    """(B,), for each pixel, of pictures that are less a half and over their `gain` (B, 1, 1, 1)."""
    squared_error = (decoded - x).square().sum(1).mean((1, 2)) / 2
    distance = eye_distance(x * gain + 0.5, decoded * gain + 0.5)
    return SQUARED_ERROR_SHARE * squared_error + EYE_WEIGHT * distance / gain.flatten() ** 2
