"""Stage 2's generator: style encoder, layered translation, renderer and appearance decoder. Photos are in [-1, 1]."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.gvs.architecture import Architecture
from models.gvs.layers import SpectralConv, conv, normed_conv, resized, with_coordinates
from models.gvs.renderer import MPI, View
from models.gvs.translation import Translator
from models.gvs.warps import Shift


class StyleEncoder(nn.Module):
    """A photo to a Gaussian over styles, as in a VAE."""

    antialias = True

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.side = arch.crop_size
        depth = max(math.ceil(math.log2(arch.crop_size / 4)), 1)  # halvings down to 4 x 4
        widths = [3, *(arch.ngf * min(2**level, 8) for level in range(depth))]
        self.body = nn.Sequential(*(normed_conv(a, b, 3, 2, arch.norm_e) for a, b in pairwise(widths)))
        self.of_body = nn.Linear(widths[-1] * math.ceil(arch.crop_size / 2**depth) ** 2, 2 * arch.z_dim)
        self.of_moments = nn.Linear(6, 2 * arch.z_dim, bias=False)  # instance norm hides brightness and contrast
        self.of_body.bias.detach()[arch.z_dim :] = -6  # with a variance of 1, noise would drown the first styles

    def forward(self, photos: Tensor) -> Tensor:
        """(B, 2, z_dim): the mean and the log variance of z."""
        moments = torch.cat(torch.std_mean(photos, (2, 3)), dim=1)
        x = F.interpolate(photos, (self.side, self.side), mode="bilinear", antialias=self.antialias)
        x = self.body(x.contiguous(memory_format=torch.channels_last))
        return (self.of_body(x.flatten(1)) + self.of_moments(moments)).float().unflatten(1, (2, -1))


def _leaky(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(SpectralConv(inputs, outputs), nn.LeakyReLU(0.2, inplace=True))


class UNetDecoder(nn.Module):
    """The appearance decoder (ADN)."""

    align_corners = False

    def __init__(self, features: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(_leaky(*pair) for pair in pairwise((features, 16, 32, 32, 64, 64)))
        self.up = nn.ModuleList(_leaky(*pair) for pair in ((64, 64), (64 + 64, 32), (32 + 32, 32), (32 + 32, 16)))
        self.out = conv(16 + 16, 3)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for stage in self.down:
            x = stage(x)
            if skips:  # the first stage stays at full size
                x = resized(x, [(side + 1) // 2 for side in x.shape[2:]], "bilinear", self.align_corners)
            skips.append(x)
        for stage, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = torch.cat([stage(resized(x, skip.shape[2:], "bilinear", self.align_corners)), skip], dim=1)
        return self.out(x)


class ShallowDecoder(nn.Module):
    """Two convolutions in place of the U-Net, for a CPU."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.first = conv(features + 2, 16)
        self.out = conv(16, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(F.leaky_relu(self.first(with_coordinates(x)), 0.2))


class Generated(NamedTuple):
    """The generator's photos, and the styles that it painted them in."""

    photos: Tensor  # (B, 3, H, W)
    styles: Tensor  # (B, 2, z_dim): the mean and the log variance
    own_losses: dict[str, Tensor]  # each (B,), that a generator brings for its own parts; the paper's has none


class Generator(nn.Module):
    """Paints an MPI's label layers in a photo's style, and shows them from another camera."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.encoder = StyleEncoder(arch)
        self.translator = Translator(arch)
        decoder_class = UNetDecoder if arch.decoder == "unet" else ShallowDecoder
        self.decoder = decoder_class(arch.feats_per_layer)

    def features(self, mpi: MPI, z: Tensor, camera: Tensor) -> Tensor:
        """An MPI's feature layers (B, K, F, H, W) in the styles `z`. Only a `PaletteGenerator` needs the `camera`."""
        return self.translator(mpi.layers, z)

    def paint(self, features: Tensor, view: View) -> Tensor:
        """Feature layers (B, K, F, H, W) to the photo of one view. Only this is done again for each frame."""
        seen = features[:, 0] if self.arch.flat else view.of(features)
        return self.colours(seen)

    def colours(self, features: Tensor) -> Tensor:
        """(B, F, H, W) to (B, 3, H, W)."""
        return self.decoder(features.contiguous(memory_format=torch.channels_last)).float().tanh()

    def forward(self, mpi: MPI, photos: Tensor, noise: Tensor, camera: Tensor, t: Tensor) -> Generated:
        """The source's MPI and photo, to the photo of the camera at t."""
        styles = self.encoder(photos)
        z = styles[:, 0] + noise * (styles[:, 1] / 2).exp()  # the reparameterisation trick
        view = View(mpi, Shift(camera, t, self.arch.inverse_depths(t.device), self.arch.size))
        return Generated(self.paint(self.features(mpi, z, camera), view), styles, {})
