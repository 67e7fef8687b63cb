"""A trained model, as `render` and `evaluate` use it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from models.gvs.architecture import Architecture
from models.gvs.generator import Generator
from models.gvs.renderer import View
from models.gvs.uplifting import Uplifter
from models.gvs.warps import Shift, Turn

KEPT_STYLES = 32


class Frame(NamedTuple):
    """What one camera sees."""

    photo: Tensor | None  # (3, H, W) in [0, 1]
    chances: Tensor  # (C, H, W): the probability of each class
    inverse_depth: Tensor  # (H, W), per metre
    seen: Tensor  # (H, W): how much of the pixel the source camera saw


class GVS(nn.Module):
    """The uplifting network, the average of the generator's weights, and the styles of some training photos."""

    styles: Tensor

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.sun = Uplifter(arch)
        self.generator = Generator(arch)
        self.register_buffer("styles", torch.zeros(KEPT_STYLES, 2, arch.z_dim))

    def style_of(self, photos: Tensor) -> Tensor:
        """(B, 2, z_dim) from uint8 (B, 3, H, W)."""
        return self.generator.encoder(photos.to(self.styles.device) / 127.5 - 1)

    def random_style(self, rng: torch.Generator) -> Tensor:
        """(z_dim,), near a training photo's. The KL weight is far too small to make N(0, I) a likely style."""
        mean, log_variance = self.styles[torch.randint(KEPT_STYLES, (), generator=rng)]
        return mean + (log_variance / 2).exp() * torch.randn(len(mean), generator=rng).to(mean.device)

    @torch.no_grad()
    def frames(
        self,
        labels: Tensor,
        z: Tensor | None,
        camera: Tensor,
        poses: Tensor,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Iterator[Frame]:
        """One map (H, W) from each pose [R | t] (N, 3, 4), on the CPU. With no style there is no photo."""
        device = self.styles.device
        size = self.arch.size
        camera = camera[None].to(device)
        rho = self.arch.inverse_depths(device)
        with autocast():
            mpi = self.sun(labels[None].to(device))
            features = None if z is None else self.generator.translator(mpi.layers, z[None])
        for pose in poses:
            rotation = pose[None, :, :3].to(device)
            t = pose[None, :, 3].to(device)
            straight = torch.equal(pose[:, :3], torch.eye(3))
            view = View(mpi, Shift(camera, t, rho, size) if straight else Turn(camera, rotation, t, rho, size))
            with autocast():
                photo = None if features is None else (self.generator.paint(features, view)[0].cpu() + 1) / 2
            chances = view.of(mpi.layers)
            yield Frame(photo, chances[0].cpu(), view.inverse_depth()[0].cpu(), view.seen()[0].cpu())
