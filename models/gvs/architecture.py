"""All that shapes the networks. The defaults are the paper's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from common.errors import InputError

# The translation network's blocks: each one's width in units of ngf, and whether the picture doubles before it.
BLOCKS = {
    "few": ((4, False), (4, True), (2, True), (1, True)),
    "some": ((4, False), (4, True), (4, True), (2, True), (1, True)),
    "normal": ((16, False), (16, True), (16, False), (8, True), (4, True), (2, True), (1, True)),
    "more": ((16, False), (16, True), (16, True), (8, True), (4, True), (2, True), (1, True)),
    "most": ((16, False), (16, True), (16, True), (8, True), (4, True), (2, True), (1, True), (0.5, True)),
}

WITH_PALETTE = ("places", "textures")  # the kinds of --modulation whose style is a colour for each class


@dataclass(frozen=True)
class Architecture:
    """The fields have the names of train_gvs.py's flags, which explain them. A checkpoint holds it."""

    height: int = 256
    width: int = 256
    num_classes: int = 13
    num_layers: int = 3  # K
    num_planes: int = 32  # D. With one plane there is no geometry: the model only paints a label map.
    near_plane: float = 1.5
    far_plane: float = 20_000
    sun: str = "paper"
    sun_widths: tuple[int, ...] = (32, 64, 128, 256, 512, 512, 512)
    mpi_encoder_features: int = 96
    embedding_size: int | None = None
    feats_per_layer: int = 20  # F
    ngf: int = 64
    num_upsampling_layers: str = "normal"
    modulation: str = "spade"
    spade_k_size: int = 3
    spade_norm: str = "batch"
    z_dim: int = 256
    crop_size: int = 256
    norm_e: str = "spectralinstance"
    decoder: str = "unet"

    def __post_init__(self) -> None:
        if self.near_plane >= self.far_plane:
            raise InputError("--near-plane must be less than --far-plane")
        if self.spade_k_size % 2 == 0:
            raise InputError("--spade-k-size must be odd")
        if len(self.sun_widths) < 2:
            raise InputError("--sun-widths needs at least two")
        if self.has_surfaces and self.embedding_size:
            raise InputError(f"--sun {self.sun} takes no --embedding-size")
        if self.modulation in WITH_PALETTE and self.z_dim != 3 * self.num_classes:
            raise InputError(f"a palette has a colour for each class, so --z-dim is {3 * self.num_classes}")

    @property
    def size(self) -> tuple[int, int]:
        """The rows and columns that the networks work at."""
        return self.height, self.width

    @property
    def flat(self) -> bool:
        """Whether there is only one plane, and so no geometry."""
        return self.num_planes == 1

    @property
    def has_surfaces(self) -> bool:
        """Whether the uplifting network predicts depths, rather than each plane's opacity."""
        return self.sun in ("surfaces", "rays")

    def inverse_depths(self, device: torch.device) -> Tensor:
        """rho (D,) per metre, from near to far."""
        return torch.linspace(1 / self.near_plane, 1 / self.far_plane, self.num_planes, device=device)


# What the uplifting network was trained for, and so what it brings along to another run.
SUN_FIELDS = (
    "num_classes",
    "num_layers",
    "num_planes",
    "near_plane",
    "far_plane",
    "sun",
    "sun_widths",
    "mpi_encoder_features",
    "embedding_size",
)
