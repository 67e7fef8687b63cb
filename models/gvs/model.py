"""A trained model, as `render` and `evaluate` use it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from models.gvs.architecture import WITH_PALETTE, Architecture
from models.gvs.enlarging import Enlarger
from models.gvs.generator import Generator
from models.gvs.layers import one_hot
from models.gvs.palette_generator import PaletteGenerator
from models.gvs.renderer import MPI, View, blend_weights, by_pixel
from models.gvs.uplifting import Uplifter
from models.gvs.warps import Shift, Turn, Warp

KEPT_STYLES = 32

Autocast = Callable[[], AbstractContextManager[Any]]


class Frame(NamedTuple):
    """What one camera sees."""

    photo: Tensor | None  # (3, H, W) in [0, 1]
    chances: Tensor | None  # (C, H, W): the probability of each class. A moved photo has none.
    inverse_depth: Tensor  # (H, W), per metre
    seen: Tensor  # (H, W): how much of the pixel the source camera saw


class GVS(nn.Module):
    """The uplifting network, the average of the generator's weights, and the styles of some training photos."""

    styles: Tensor

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.sun = Uplifter(arch)
        self.generator = PaletteGenerator(arch) if arch.modulation in WITH_PALETTE else Generator(arch)
        self.register_buffer("styles", torch.zeros(KEPT_STYLES, 2, arch.z_dim))

    def style_of(self, photos: Tensor) -> Tensor:
        """(B, 2, z_dim) from uint8 (B, 3, H, W)."""
        return self.generator.encoder(photos.to(self.styles.device) / 127.5 - 1)

    def daylight_style(self) -> Tensor:
        """(z_dim,). Of the styles that training keeps, the first is that with the brightest sky."""
        return self.styles[0, 0]

    def random_style(self, rng: torch.Generator) -> Tensor:
        """(z_dim,), near a training photo's. The KL weight is far too small to make N(0, I) a likely style."""
        mean, log_variance = self.styles[torch.randint(KEPT_STYLES, (), generator=rng)]
        return mean + (log_variance / 2).exp() * torch.randn(len(mean), generator=rng).to(mean.device)

    def warp(self, camera: Tensor, pose: Tensor, size: tuple[int, ...]) -> Warp:
        """From the map's camera (4,) to the same camera at a pose [R | t] (3, 4), which is on the CPU."""
        rho = self.arch.inverse_depths(camera.device)
        rotation = pose[None, :, :3].to(camera.device)
        t = pose[None, :, 3].to(camera.device)
        if torch.equal(pose[:, :3], torch.eye(3)):
            return Shift(camera[None], t, rho, size)
        return Turn(camera[None], rotation, t, rho, size)

    @torch.no_grad()
    def lift(
        self,
        labels: Tensor,
        z: Tensor | None,
        camera: Tensor,
        autocast: Autocast = nullcontext,
        detail: Tensor | None = None,
    ) -> tuple[MPI, Tensor | None]:
        """One map's MPI and its feature layers (1, K, F, H, W). With no style there are no features.

        `labels` has the networks' size. `detail` is the same map at a larger one, which the results then have.
        """
        labels = labels.to(self.styles.device)
        cameras = camera[None].to(labels.device)
        enlarged = None if detail is None else Enlarger(labels, detail.to(labels.device))
        with autocast():
            mpi = self.sun(labels[None], cameras) if self.arch.sun == "rays" else self.sun(labels[None])
            features = None if z is None else self._features(mpi, z[None], cameras, enlarged)
        if enlarged is None:
            return mpi, features

        layers = enlarged(mpi.layers)
        layers[:, 0] = one_hot(enlarged.labels[None], self.arch.num_classes)
        return MPI(layers, enlarged(mpi.alpha), enlarged(mpi.association)), features

    def _features(self, mpi: MPI, z: Tensor, cameras: Tensor, enlarged: Enlarger | None) -> Tensor:
        if isinstance(self.generator, PaletteGenerator) and self.arch.modulation == "textures":
            return self.generator.features(mpi, z, cameras, enlarged)
        features = self.generator.features(mpi, z, cameras)
        return enlarged(features) if enlarged else features

    @torch.no_grad()
    def frames(
        self,
        labels: Tensor,
        z: Tensor | None,
        camera: Tensor,
        poses: Tensor,
        autocast: Autocast = nullcontext,
        detail: Tensor | None = None,
    ) -> Iterator[Frame]:
        """One map (H, W) from each pose [R | t] (N, 3, 4), on the CPU. The other arguments are as in `lift`."""
        mpi, features = self.lift(labels, z, camera, autocast, detail)
        camera = camera.to(self.styles.device)
        mpi = mpi._replace(layers=by_pixel(mpi.layers), association=mpi.association.contiguous())
        features = None if features is None else by_pixel(features)
        for pose in poses:
            view = View(mpi, self.warp(camera, pose, mpi.alpha.shape[2:]))
            with autocast():
                photo = None if features is None else (self.generator.paint(features, view)[0].cpu() + 1) / 2
            chances = view.of(mpi.layers)
            yield Frame(photo, chances[0].cpu(), view.inverse_depth()[0].cpu(), view.seen()[0].cpu())

    @torch.no_grad()
    def planes(
        self, labels: Tensor, z: Tensor, camera: Tensor, autocast: Autocast = nullcontext, detail: Tensor | None = None
    ) -> Tensor:
        """The scene as plain RGBA planes from near to far: (D, 4, H, W) in [0, 1], on the CPU."""
        mpi, features = self.lift(labels, z, camera, autocast, detail)
        assert features is not None
        weights = blend_weights(mpi.alpha)[0, :, None]  # (D, 1, H, W)

        def colours_of(shares: Tensor) -> Tensor:
            """(3, H, W), of the layers mixed by these shares (K, H, W)."""
            with autocast():
                return (self.generator.colours((shares[:, None] * features).sum(1))[0] + 1) / 2

        # A frame decodes the blend of the planes' features. A viewer can only blend their colours, which differs. So
        # all planes are shifted by that difference, and from the map's own camera the two agree.
        photo = colours_of((weights * mpi.association[0]).sum(0))
        colours = torch.stack([colours_of(shares) for shares in mpi.association[0]])
        for _ in range(4):  # clipping takes some of each shift back
            colours = (colours + photo - (weights * colours).sum(0)).clamp(0, 1)

        opacity = mpi.alpha[0, :, None].clone()
        opacity[-1] = 1
        return torch.cat([colours, opacity], dim=1).cpu()
