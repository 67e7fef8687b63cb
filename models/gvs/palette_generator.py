"""`--modulation places` and `textures`: generators for when there is little time to train. Photos are in [-1, 1].

Their style is a palette: each class's mean colour in the photo, much as in SEAN (Zhu et al. 2020). A layer starts
in those colours, so the network has only shading and detail to learn. They render colours, and need no decoder.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.gvs.architecture import Architecture
from models.gvs.enlarging import Enlarger
from models.gvs.generator import Generated
from models.gvs.places import encode_places
from models.gvs.renderer import MPI, View, source_inverse_depth
from models.gvs.scores import contrast_error, pixel_error
from models.gvs.textures import Painter
from models.gvs.translation import Translator
from models.gvs.uplifting import SmallUNet
from models.gvs.warps import Shift

SEGMENTER_WIDTHS = (16, 16, 24, 24)
LOG_VARIANCE = -9.0  # of every style: a colour varies by about one grey level
SOURCE_WEIGHT = 20
CONTRAST_WEIGHT = 10


class PaletteEncoder(nn.Module):
    """A photo to its palette. A small U-Net finds the classes, so a style photo needs no labels."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.side = arch.crop_size
        self.segmenter = SmallUNet(3, arch.num_classes, SEGMENTER_WIDTHS)
        self.usual_colours = nn.Linear(6, 3 * arch.num_classes)  # for a class that the photo does not show

    def forward(self, photos: Tensor) -> Tensor:
        """(B, 2, 3 C): the mean and the log variance of z, as a `StyleEncoder` gives them."""
        return self._styles(*self._look_at(photos))

    def styles_and_loss(self, photos: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """The same, and the loss (B,) that trains this encoder on the photos' true `classes` (B, C, H, W)."""
        pixels, logits, usual = self._look_at(photos)
        shares = F.adaptive_avg_pool2d(classes, self.side).flatten(2)  # (B, C, N)
        areas = shares.sum(2, keepdim=True)
        weights = shares * areas.clamp(min=1).rsqrt()  # so that small classes are learned too
        cross_entropy = -(weights * logits.log_softmax(1)).sum((1, 2)) / weights.sum((1, 2)).clamp(min=1e-6)

        true_colours = _weighted_sums(shares, pixels) / areas.clamp(min=1e-6)
        colour_error = ((usual - true_colours).abs() * (areas >= 1)).mean((1, 2))
        return self._styles(pixels, logits, usual), cross_entropy + colour_error

    def _look_at(self, photos: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """N pixels (B, 3, N), their classes' logits (B, C, N), and the usual colours in such a light (B, C, 3)."""
        small = F.interpolate(photos.float(), (self.side, self.side), mode="bilinear", antialias=True)
        logits = self.segmenter(small.contiguous(memory_format=torch.channels_last))
        usual = self.usual_colours(torch.cat(torch.std_mean(small, (2, 3)), dim=1))
        return small.flatten(2), logits.float().flatten(2), usual.float().unflatten(1, (-1, 3))

    def _styles(self, pixels: Tensor, logits: Tensor, usual: Tensor) -> Tensor:
        weights = logits.detach().softmax(1) ** 4  # only pixels that it is sure of count
        colours = (_weighted_sums(weights, pixels) + usual.detach()) / (weights.sum(2, keepdim=True) + 1)
        mean = colours.flatten(1)
        return torch.stack([mean, torch.full_like(mean, LOG_VARIANCE)], dim=1)


def _weighted_sums(weights: Tensor, pixels: Tensor) -> Tensor:
    """(B, C, N) and (B, 3, N) to (B, C, 3). Autocast would take a matrix product in half precision."""
    return (weights[:, :, None] * pixels[:, None]).sum(3)


class PaletteGenerator(nn.Module):
    """It has the methods of a `Generator`. Its features are red, green and blue."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.encoder = PaletteEncoder(arch)
        if arch.modulation == "textures":
            self.painter = Painter(arch)
        else:
            self.translator = Translator(replace(arch, feats_per_layer=4))  # a colour to add, and a brightness

    def features(self, mpi: MPI, z: Tensor, camera: Tensor, enlarger: Enlarger | None = None) -> Tensor:
        """The layers' colours (B, K, 3, H, W), from the palettes `z`. `camera` (B, 4) is the source's.

        Only a `Painter` takes an `enlarger`, and paints at its size.
        """
        flat = torch.einsum("bkchw,bcx->bkxhw", mpi.layers, z.unflatten(1, (-1, 3))).float()
        if self.arch.modulation == "textures":
            changes = self.painter(mpi, z, camera, enlarger).float()
            flat = enlarger(flat) if enlarger else flat
        else:
            inverse_depth = source_inverse_depth(mpi, self.arch.inverse_depths(camera.device))
            changes = self.translator(mpi.layers, z, encode_places(inverse_depth, camera)).float()

        added, brightness = changes.split([3, 1], dim=2)
        return flat + (flat + 1) * brightness / 2 + added / 4  # black is -1

    def paint(self, features: Tensor, view: View) -> Tensor:
        """The photo of one view."""
        return self.colours(features[:, 0] if self.arch.flat else view.of(features))

    def colours(self, features: Tensor) -> Tensor:
        """In training they are not clipped, so that a colour out of range keeps its gradient."""
        return features if self.training else features.clamp(-1, 1)

    def forward(self, mpi: MPI, photos: Tensor, noise: Tensor, camera: Tensor, t: Tensor) -> Generated:
        """The source's MPI and photo, to the photo of the camera at t."""
        styles, style_loss = self.encoder.styles_and_loss(photos, mpi.layers[:, 0])
        z = styles[:, 0] + noise * (styles[:, 1] / 2).exp()
        view = View(mpi, Shift(camera, t, self.arch.inverse_depths(t.device), self.arch.size))
        features = self.features(mpi, z, camera)
        losses = {"style": style_loss}
        if self.arch.modulation == "textures":
            # In the source view no error of depth shifts the picture, so this is where small things are learned.
            labels = mpi.layers[:, 0].max(1).indices
            unmoved = features[:, 0]
            losses["source"] = SOURCE_WEIGHT * pixel_error(unmoved, photos, labels, self.arch.num_classes, balance=0.6)
            losses["contrast"] = CONTRAST_WEIGHT * contrast_error(unmoved, photos, mpi.layers[:, 0])
        return Generated(self.paint(features, view), styles, losses)
