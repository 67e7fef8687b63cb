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
from models.gvs.patterns import texture
from models.gvs.places import encode_places
from models.gvs.renderer import MPI, View, source_inverse_depth
from models.gvs.scores import contrast_error, pixel_weights
from models.gvs.textures import ROLES, Painter
from models.gvs.translation import Translator
from models.gvs.uplifting import SmallUNet
from models.gvs.warps import Shift

SEGMENTER_WIDTHS = (16, 16, 24, 24)
LOG_VARIANCE = -9.0  # of every style: a colour varies by about one grey level
SOURCE_WEIGHT = 20
CONTRAST_WEIGHT = 20
VEHICLE_WEIGHT = 6  # in the source loss. Vehicles are small, and have the most detail that their outline tells.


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

    def styles_and_loss(self, photos: Tensor, classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The same, with the loss (B,) that trains this encoder on the photos' true `classes` (B, C, H, W).

        Last come the true palettes (B, 3 C). In them, only a class that a photo does not show has this encoder's guess.
        """
        pixels, logits, usual = self._look_at(photos)
        shares = F.adaptive_avg_pool2d(classes, self.side).flatten(2)  # (B, C, N)
        areas = shares.sum(2, keepdim=True)
        weights = shares * areas.clamp(min=1).rsqrt()  # so that small classes are learned too
        cross_entropy = -(weights * logits.log_softmax(1)).sum((1, 2)) / weights.sum((1, 2)).clamp(min=1e-6)

        true_colours = _weighted_sums(shares, pixels) / areas.clamp(min=1e-6)
        colour_error = ((usual - true_colours).abs() * (areas >= 1)).mean((1, 2))
        styles = self._styles(pixels, logits, usual)
        true_palettes = torch.where(areas >= 1, true_colours, styles[:, 0].view_as(true_colours)).flatten(1)
        return styles, cross_entropy + colour_error, true_palettes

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
        if self.arch.modulation == "textures":
            return _with_texture(*self._plain_and_texture(mpi, z, camera, enlarger))
        inverse_depth = source_inverse_depth(mpi, self.arch.inverse_depths(camera.device))
        changes = self.translator(mpi.layers, z, encode_places(inverse_depth, camera)).float()
        return _changed(_class_colours(mpi, z), changes)

    def _plain_and_texture(
        self, mpi: MPI, z: Tensor, camera: Tensor, enlarger: Enlarger | None = None
    ) -> tuple[Tensor, Tensor]:
        """A `Painter`'s layers without patterns (B, K, 3, H, W), and what those add to the first (B, 3, H, W)."""
        flat = _class_colours(mpi, z)
        flat = enlarger(flat) if enlarger else flat
        painted = self.painter(mpi, z, camera, enlarger)
        return _changed(flat, painted.changes), texture(painted.patterns, painted.shown, flat[:, 0], z)

    def paint(self, features: Tensor, view: View) -> Tensor:
        """The photo of one view."""
        return self.colours(features[:, 0] if self.arch.flat else view.of(features))

    def colours(self, features: Tensor) -> Tensor:
        """In training they are not clipped, so that a colour out of range keeps its gradient."""
        return features if self.training else features.clamp(-1, 1)

    def forward(self, mpi: MPI, photos: Tensor, noise: Tensor, camera: Tensor, t: Tensor) -> Generated:
        """The source's MPI and photo, to the photo of the camera at t."""
        classes = mpi.layers[:, 0]
        styles, style_loss, true_palettes = self.encoder.styles_and_loss(photos, classes)
        jitter = noise * (styles[:, 1] / 2).exp()
        view = View(mpi, Shift(camera, t, self.arch.inverse_depths(t.device), self.arch.size))
        if self.arch.modulation == "places":
            features = self.features(mpi, styles[:, 0] + jitter, camera)
            return Generated(self.paint(features, view), styles, {"style": style_loss})

        # A painter that learned on the encoder's mistakes would hedge against them, and turn every car grey.
        plain, patterned = self._plain_and_texture(mpi, true_palettes + jitter, camera)
        features = _with_texture(plain, patterned)

        # In the source view no error of depth shifts the picture, so this is where small things are learned.
        source = self._source_error(features[:, 0], photos, classes)
        # Only the patterns may answer this loss. The network itself would draw blotches.
        contrast = contrast_error(plain[:, 0].detach() + patterned, photos, classes)
        losses = {"style": style_loss, "source": SOURCE_WEIGHT * source, "contrast": CONTRAST_WEIGHT * contrast}
        return Generated(self.paint(features, view), styles, losses)

    def _source_error(self, fake: Tensor, real: Tensor, classes: Tensor) -> Tensor:
        """(B,): the pixels' absolute error, in which small classes weigh more, and vehicles most."""
        weights = pixel_weights(classes.max(1).indices, self.arch.num_classes, balance=0.6)
        weights = weights / weights.mean(dim=(1, 2), keepdim=True).clamp(min=1e-12)
        is_vehicle = self.painter.where(classes)[:, ROLES.index("vehicle")]
        weights = weights * (1 + (VEHICLE_WEIGHT - 1) * is_vehicle)
        return (weights[:, None] * (fake - real).abs()).mean(dim=(1, 2, 3))


def _class_colours(mpi: MPI, z: Tensor) -> Tensor:
    """(B, K, 3, H, W): each layer in the flat colours of the palettes z (B, 3 C)."""
    return torch.einsum("bkchw,bcx->bkxhw", mpi.layers, z.unflatten(1, (-1, 3))).float()


def _changed(flat: Tensor, changes: Tensor) -> Tensor:
    """Colours (B, K, 3, H, W) after a network's `changes` (B, K, 4, H, W): a colour to add, and a brightness."""
    added, brightness = changes.split([3, 1], dim=2)
    return flat + (flat + 1) * brightness / 2 + added / 4  # black is -1


def _with_texture(plain: Tensor, patterned: Tensor) -> Tensor:
    """Only the first layer gets it."""
    return torch.cat([plain[:, :1] + patterned[:, None], plain[:, 1:]], dim=1)
