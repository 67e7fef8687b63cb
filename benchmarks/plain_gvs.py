"""The renderer and the GAN step as the paper describes them. The results are the same, so tests use them as oracles."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from data.gvs.scenes import Sample
from models.gvs.discriminator import Discriminator
from models.gvs.generator import Generated, Generator
from models.gvs.renderer import MPI
from models.gvs.uplifting import Uplifter
from train_gvs import Config, gan_losses, with_added_losses


def homographies(camera: Tensor, rotation: Tensor, t: Tensor, rho: Tensor, size: tuple[int, ...]) -> Tensor:
    """(B, D, 3, 3): K (R + rho t n^T) K^-1, from source to target pixels."""
    height, width = size
    k = torch.zeros(len(camera), 1, 3, 3, device=t.device, dtype=t.dtype)
    k[:, 0, [0, 1, 0, 1], [0, 1, 2, 2]] = camera * camera.new_tensor([width, height, width, height])  # fx, fy, cx, cy
    k[..., 2, 2] = 1
    return k @ (rotation[:, None] + rho[:, None, None] * F.pad(t[:, None, :, None], (2, 0))) @ k.inverse()


def plain_render(mpi: MPI, features: Tensor, camera: Tensor, rotation: Tensor, t: Tensor, rho: Tensor) -> Tensor:
    """A 3 x 3 product for each pixel, association by broadcasting, and planes laid over each other from the back."""
    batch, planes, height, width = mpi.alpha.shape
    x, y = torch.meshgrid(*(torch.arange(n, device=t.device).to(t.dtype) + 0.5 for n in (width, height)), indexing="xy")
    back = homographies(camera, rotation, t, rho, (height, width)).inverse()
    source = (back[:, :, None, None] @ torch.stack([x, y, torch.ones_like(x)], dim=-1)[..., None]).squeeze(-1)
    grid = (2 * source[..., :2] / source[..., 2:] / t.new_tensor([width, height]) - 1).flatten(0, 1)

    def warped(pictures: Tensor) -> tuple[Tensor, ...]:
        moved = F.grid_sample(pictures.flatten(0, 1), grid, padding_mode="border", align_corners=False)
        return moved.unflatten(0, (batch, planes)).unbind(1)

    colours = warped((mpi.association[:, :, :, None] * features[:, None]).sum(2))
    alphas = warped(mpi.alpha[:, :, None])
    out = colours[-1]
    for d in reversed(range(planes - 1)):
        alpha = alphas[d] * (source[:, d, None, ..., 2] > 0)
        out = alpha * colours[d] + (1 - alpha) * out
    return out


def plain_gradients(
    sun: Uplifter,
    gen: Generator,
    disc: Discriminator,
    perceptual: Callable[..., Tensor] | None,
    pair: Sample,
    noise: Tensor,
    cfg: Config,
) -> None:
    """One whole pass for the generator's gradients, and another, with no graph through it, for the discriminator's."""
    real = pair.target_photo / 127.5 - 1
    straight = torch.eye(3).to(pair.t).expand(len(noise), 3, 3)

    def generated() -> Generated:
        mpi = sun(pair.labels)
        styles = gen.encoder(pair.photo / 127.5 - 1)
        features = gen.translator(mpi.layers, styles[:, 0] + noise * (styles[:, 1] / 2).exp())
        with torch.autocast(noise.device.type, enabled=False):
            seen = plain_render(
                mpi, features.float(), pair.camera, straight, pair.t, gen.arch.inverse_depths(noise.device)
            )
        return Generated(gen.decoder(seen.contiguous(memory_format=torch.channels_last)).float().tanh(), styles, {})

    def losses(fake: Generated, perceived: Tensor | None) -> dict[str, Tensor]:
        judged = disc(pair.target_labels.repeat(2, 1, 1), torch.cat([fake.photos, real]))
        papers = gan_losses(fake, judged, perceived, cfg)
        return with_added_losses(papers, fake, real, pair.target_labels, gen.arch.num_classes, cfg)

    fake = generated()
    perceived = perceptual(fake.photos, real) if perceptual else None
    losses(fake, perceived)["loss"].mean().backward(inputs=list(gen.parameters()))
    with torch.no_grad():
        fake = generated()
    losses(fake, None)["d_loss"].mean().backward()


def plain_warp(photo: Tensor, disparity: Tensor) -> tuple[Tensor, Tensor]:
    """The right view (3, H, W) of a left photo, and which of its pixels are holes.

    Each pixel moves by its disparity in whole pixels, and the nearer one wins. A hole takes the farther of the two
    pixels beside it in its row.
    """
    height, width = disparity.shape
    columns = torch.arange(width).expand(height, -1)
    landing = (columns - disparity).round().long()
    lands = landing >= 0
    # Of the pixels that land in one place, the nearest comes from furthest right.
    source = torch.full((height, width), -1).scatter_reduce(1, landing.clamp(min=0), columns.where(lands, -1), "amax")

    is_hole = source < 0
    left = columns.where(~is_hole, 0).cummax(1).values
    right = columns.where(~is_hole, width - 1).flip(1).cummin(1).values.flip(1)
    nearness = disparity.gather(1, source.clamp(min=0)).where(~is_hole, torch.inf)
    neighbour = left.where(nearness.gather(1, left) < nearness.gather(1, right), right)
    return photo.gather(2, source.gather(1, neighbour).clamp(min=0).expand(3, -1, -1)), is_hole
