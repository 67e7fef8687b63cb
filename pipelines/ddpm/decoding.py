"""From what a network draws to pixels, where those are not the same: latents, and other floats."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Generator, Tensor

from common.errors import InputError
from common.runtime.devices import full_fp32
from data.image_sets.dataset import ImageData, ImageSet
from data.image_sets.values import Values
from models.ddpm.diffusion import to_pixels

Decode = Callable[[Tensor], Tensor]  # (B, C, H, W) to pictures (B, 1 or 3, H', W'), usually in [-1, 1]

USUAL_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))
DECODED_FOR_RANGE = 8  # samples
MOST_VALUES_FOR_RANGE = 2**24


@dataclass(frozen=True)
class Decoding:
    """What a checkpoint remembers about it."""

    pixel_shape: tuple[int, int, int]  # (C, H, W)
    black: float
    white: float
    by_script: bool  # its decoder makes the pictures. Else they are the data's floats, learned in [-1, 1].


@dataclass(frozen=True)
class Decoder:
    """`Decoder()` is for a network that draws pixels in [-1, 1]."""

    decoding: Decoding | None = None
    decode: Decode | None = None
    device: torch.device = torch.device("cpu")

    @property
    def keeps_floats(self) -> bool:
        """Whether the floats are the result, and pixels only a view of it."""
        return self.decoding is not None and not self.decoding.by_script

    def floats(self, x: Tensor) -> Tensor:
        """In the data's own units, on the CPU."""
        assert self.decoding is not None
        return (self.decoding.black + (x.float() + 1) / 2 * (self.decoding.white - self.decoding.black)).cpu()

    def __call__(self, x: Tensor) -> Tensor:
        """uint8 (B, C, H, W) on the CPU."""
        if self.decode is None or self.decoding is None:
            return to_pixels(x)
        pictures = _decoded(self.decode, x, self.device)
        return to_pixels(_to_unit(pictures, self.decoding))

    def applied_to(self, data: ImageData) -> ImageData:
        """`data`, with pixels for the splits that have none, and with floats in the range that the network learns."""
        if self.decoding is None:
            return data
        return replace(data.mapped(self._with_pixels), channels=self.decoding.pixel_shape[0])

    def _with_pixels(self, images: ImageSet) -> ImageSet:
        if images.has_pixels or images.values is None or self.decoding is None:
            return images
        values = _Rescaled(images.values, self.decoding) if self.keeps_floats else images.values
        pixels = DecodedPixels(values, self, self.decoding.pixel_shape)
        cached = replace(images.cached, pixels=pixels, checksum=f"{images.cached.checksum} decoded")
        return replace(images, cached=cached, values=values)


@torch.no_grad()
def _decoded(decode: Decode, x: Tensor, device: torch.device) -> Tensor:
    with full_fp32(device):  # an autoencoder may overflow in half precision
        return decode(x.to(device).float())


def _to_unit(values: Tensor, decoding: Decoding) -> Tensor:
    return (values - decoding.black) / (decoding.white - decoding.black) * 2 - 1


@dataclass(frozen=True)
class _Rescaled:
    values: Values
    decoding: Decoding

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.values.shape

    def draw(self, rows: np.ndarray, is_mirrored: Tensor, rngs: Sequence[Generator] | None) -> Tensor:
        return _to_unit(self.values.draw(rows, is_mirrored, rngs), self.decoding)


@dataclass(frozen=True)
class DecodedPixels:
    """Stands in for an array of pixels (N, H, W, C), and decodes the rows that are asked for."""

    values: Values
    decoder: Decoder
    pixel_shape: tuple[int, int, int]

    @property
    def shape(self) -> tuple[int, ...]:
        """Like an array's, but with no count."""
        channels, height, width = self.pixel_shape
        return -1, height, width, channels

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        x = self.values.draw(rows, torch.zeros(len(rows), dtype=torch.bool), None)
        return self.decoder(x).permute(0, 2, 3, 1).numpy()


def decoder_for(data: ImageData, decode: Decode | None, device: torch.device) -> Decoder:
    """For a new model of this data. `decode` is the script's, if it has one."""
    images = data.train
    if decode is None and images.values is None:
        return Decoder()
    if decode is None:
        channels, height, width = images.clean_shape
        if channels not in (1, 3) or images.has_pixels:
            raise InputError(
                f"{data.name} has floats in {channels} channels, which are no pictures. If they are latents, give their"
                " --vae; or give PARTS a build_decoder that makes pictures of them."
            )
        some = images.subset(max(MOST_VALUES_FOR_RANGE // (channels * height * width), 1))
        return Decoder(Decoding(images.clean_shape, *_range_of(some.clean(range(len(some)))), by_script=False))

    some = images.subset(1 if images.has_pixels else DECODED_FOR_RANGE)
    pictures = _decoded(decode, some.clean(range(len(some))), device)
    _, channels, height, width = pictures.shape
    if channels not in (1, 3) or (images.has_pixels and images.image_shape != (channels, height, width)):
        wanted = f"the data's {images.image_shape}" if images.has_pixels else "1 or 3 channels"
        raise InputError(f"the decoder makes pictures of the shape {(channels, height, width)}, not of {wanted}")
    # EDM2 encodes pictures in [0, 1], and REPA, with the same tool, in [-1, 1]. Only the decoded values tell.
    has_negatives = images.has_pixels or (pictures < -0.15).float().mean() > 0.005
    black = -1.0 if has_negatives else 0.0
    return Decoder(Decoding((channels, height, width), black, 1.0, by_script=True), decode, device)


def _range_of(values: Tensor) -> tuple[float, float]:
    """A usual range of pictures if the values fill half of one, and else their own."""
    least = float(values.min())
    most = float(values.max())
    for black, white in USUAL_RANGES:
        if black <= least and most <= white and most - least >= (white - black) / 2:
            return black, white
    if least == most:
        raise InputError(f"every value in the data is {least:g}")
    return least, most
