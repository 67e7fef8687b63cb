"""Train a photo codec like the shipped one. It is Quintet's own experiment, and from no paper.

    python examples/train_photo_codec.py --config demo             # under a minute on a CPU; the same command resumes
    python examples/train_photo_codec.py --config context-photo --data-dir photos   # one like the shipped prior
    python examples/train_photo_codec.py encode photo.jpg --checkpoint runs/demo/photo_codec --bpp 0.3
    python examples/train_photo_codec.py decode runs/demo/photo_codec/encoded
    python examples/train_photo_codec.py evaluate --checkpoint runs/demo/photo_codec

Like COMBINER (run_inr_compress.py), it sends one sample of a Gaussian posterior by relative entropy coding. But the
sample is of latents, under networks that all images share, and those networks are the prior that is trained here.

Each image is first divided by a gain: a larger one gives a smaller, noisier file. A learned orthogonal transform turns
each 32 x 32 square into coefficients, as JPEG's DCT does. Side latents say how large those will be, and a small network
turns their noisy samples back into the picture. With --context, the coefficients go in turns, and each turn is
predicted from those before. The equations are in the two network.py files of models/codec/.
The manual is docs/inr_photos.md.
"""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

sys.path.append(str(Path(__file__).resolve().parent.parent))  # finds Quintet from examples/; not needed once installed

from common import Batch, Draw, Run, RunConfig, World, generators, option, rand, randn, run_command
from models.codec.context.network import ContextNet, TunedNet
from models.codec.context.tuning import Aim
from models.codec.eye import distortion_by_eye
from models.codec.latent.decoder import decode_region
from models.codec.latent.network import LatentNet
from models.codec.latent.transform import centred, gains_at
from models.muon import AdamAndMuon
from pipelines.inr import Parts, commands
from pipelines.inr.training import set_up_photo_codec, write_coded_preview, write_prior

# ----------------------------------------------------------------------------------------------------------------------
# Settings


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """The flags of `train`. A resumed run may change only the `free` ones."""

    # Data
    data_dir: Path | None = option(None, "a folder of images, CIFAR-10, or a .npz file", free=True)
    builtin_data: bool = option(True, "use scikit-image's photos if there is no --data-dir", free=True)
    tile: tuple[int, ...] = option((64, 64), "rows and columns of a training tile", least=2, most=4096)
    tiles: int = option(4096, "most tiles to train on; they stay in memory", least=1, most=2**22)
    val_images: int = option(32, "tiles to validate on", least=1, most=4096)

    # Rate
    bpp: float | None = option(0.5, "the rate in bits per pixel", unsets="bytes")
    bytes: int | None = option(None, "the rate, as the bytes of one small image's whole file", least=10, unsets="bpp")
    gain_spread: float = option(3.5, "vary each gain by up to this factor, to serve many rates", least=1, most=20)

    # Network
    context: bool = option(False, "predict each coefficient from those before: better for photos, and slower")
    tuned: bool = option(False, "with --context: learn to code for the eye as well as for PSNR, and to decode faster")
    checkpoint: Path | None = option(None, "with --tuned: a context prior of the same --width to start from")
    width: int = option(48, "channels of the networks", least=2, most=256)
    depth: int = option(3, "residual layers of the last filter", least=0, most=16)

    # Optimiser
    lr: float = option(3e-3, "peak learning rate of Adam", least=0)
    muon_lr: float = option(0.015, "peak learning rate of Muon, which trains the kernels", least=0)

    # New defaults for settings that every script has.
    steps: int = 7000
    global_batch: int = 4
    micro_batch: int | None = 128
    eval_every: int = 2000
    save_every: int = 1000


# Seconds, for tests.
SMOKE = {
    "tile": (32, 32),
    "tiles": 12,
    "val_images": 4,
    "gain_spread": 1.1,
    "depth": 1,
    "steps": 20,
    "global_batch": 12,
    "log_every": 1,
    "eval_every": 10,
    "save_every": 5,
}

# The shipped priors': hours on a CPU.
CONTEXT = {
    "context": True,
    "width": 96,
    "depth": 2,
    "tile": (128, 128),
    "tiles": 24_000,
    "val_images": 2,
    "bpp": 0.7,
    "global_batch": 3,
    "steps": 30_000,
    "muon_lr": 0.008,
}

# Each is a --config, and lists only what differs from the defaults above.
PRESETS: dict[str, Mapping[str, Any]] = {
    "smoke": {**SMOKE, "width": 8, "lr": 0.01},
    "demo": {"steps": 800},
    "latent-photo": {},
    "latent-cifar10-cpu": {
        "builtin_data": False,
        "tile": (32, 32),
        "tiles": 50_000,
        "bytes": 128,
        "gain_spread": 1.2,
        "global_batch": 16,
    },
    "context-smoke": {**CONTEXT, **SMOKE, "width": 6},
    "context-photo": CONTEXT,
    "tuned-smoke": {**CONTEXT, **SMOKE, "width": 6, "tuned": True},
    "tuned-photo": {
        **CONTEXT,
        "tuned": True,
        "checkpoint": "photo-v1",
        "tile": (160, 160),
        "global_batch": 2,
        "steps": 24_000,
        "lr": 2e-3,
        "muon_lr": 0.005,
    },
}

# ----------------------------------------------------------------------------------------------------------------------
# The method: its networks, batch, loss and optimiser

# What every command takes from this script. The latent model's decoder exists in floats, `LatentNet`, and in integers,
# `decode_region`, so that a file decodes alike on every machine. If you change one, change the other. `ContextNet`
# needs no integer twin, as long as it keeps to the operations in models/codec/context/layers.py.
PARTS = Parts(
    build_latent_network=LatentNet,
    decode_region=decode_region,
    build_context_network=ContextNet,
    build_tuned_network=TunedNet,
)


SHIFT = 2  # most pixels by which a tile is moved


def training_batch(draw: Draw, tiles: Tensor, gains: Tensor, noise_size: int, cfg: Config) -> Batch:
    """This rank's batch for one step, from uint8 `tiles` (N, 3, H, W) and the gain (N,) that suits each.

    `draw.items` are this rank's indices into them. Each has a random generator of its own in `draw.rngs`, so any split
    over the ranks sees the same batch.
    """

    def inputs_of(items: Tensor) -> Batch:
        padded = F.pad(tiles[items] / 255, (SHIFT,) * 4, mode="reflect")
        images = torch.stack([varied(tile, rng, cfg) for tile, rng in zip(padded, draw.rngs, strict=True)])
        return network_inputs(images, gains[items], draw.rngs, noise_size, cfg)

    if not cfg.tuned:
        return inputs_of(draw.items)
    partners = (draw.items + len(tiles) // 2) % len(tiles)
    return inputs_of(draw.items) + inputs_of(partners)  # one tile for PSNR, and another for the eye


def varied(padded: Tensor, rng: Generator, cfg: Config) -> Tensor:
    """A tile that is moved, turned and recoloured at random."""
    u_top, u_left, u_mirror, u_upend, u_transpose, u_colours, u_saturation = torch.rand(7, generator=rng).tolist()
    rows, columns = cfg.tile
    top = int(u_top * (2 * SHIFT + 1))
    left = int(u_left * (2 * SHIFT + 1))
    x = padded[:, top : top + rows, left : left + columns].contiguous()
    if u_mirror < 0.5:
        x = x.flip(2)

    # A part of a photo is as good any way up and in other colours. Whole small images (--bytes) keep their colours,
    # and are turned upside down only a quarter of the time.
    if cfg.bytes:
        return x.flip(1) if u_upend < 0.25 else x
    if u_upend < 0.5:
        x = x.flip(1)
    if u_transpose < 0.5 and rows == columns:
        x = x.mT

    # The context network predicts a tile's colours from its brightness, so it must mostly see true colours.
    strength = 0.4 if cfg.context else 1
    if u_colours < 0.3 * strength:
        x = x[torch.randperm(3, generator=rng)]
    elif u_colours > 1 - 0.5 * strength:
        x = x.flip(0)  # swaps red and blue
    saturation = 2.4 ** (strength * (2 * u_saturation - 1))
    return torch.lerp(x.mean(0), x, saturation)


def network_inputs(images: Tensor, gains: Tensor, rngs: list[Generator], noise_size: int, cfg: Config) -> Batch:
    """The images (B, 3, H, W), centred and over their gains; those gains (B,); and the samples' noise."""
    gains = gains * cfg.gain_spread ** (2 * rand(rngs) - 1)
    x = images - 0.5 if cfg.tuned else centred(images)  # the eye minds errors more in the dark, so it sees brightness
    return x / gains.view(-1, 1, 1, 1), gains, randn(rngs, noise_size)


def distortion_and_rate(x: Tensor, decoded: Tensor, nats: Tensor) -> tuple[Tensor, Tensor]:
    """The two terms of each image's loss, per pixel and each (B,): half its squared error, and its KL in nats.

    There is no beta. Each image x (B, 3, H, W) was divided by a gain, which acts like a quantiser's step: a larger one
    costs less.
    """
    pixels = x.shape[2] * x.shape[3]
    squared_error = (decoded - x).square().sum(dim=(1, 2, 3))
    return squared_error / (2 * pixels), nats / pixels


def losses(model: Any, batch: Batch, cfg: Config, world: World) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's distortion, rate and gain. With --tuned there are twice as many, and the later are for the eye."""
    if not cfg.tuned:
        x, gain, noise = batch
        with world.autocast():
            decoded, nats = model(x, noise)  # (B, 3, H, W) and (B,)
        return *distortion_and_rate(x, decoded, nats), gain

    x, gain, noise = (torch.cat(pair) for pair in zip(batch[:3], batch[3:], strict=True))
    half = len(x) // 2
    aim = Aim(gain.view(-1, 1, 1, 1), for_psnr=half)
    with world.autocast():
        decoded, nats = model(x, noise, aim)
    distortion, rate = distortion_and_rate(x, decoded, nats)
    by_eye = distortion_by_eye(x[half:], decoded[half:], aim.gain[half:])
    return torch.cat([distortion[:half], by_eye]), rate, gain


def make_optimizer(net: LatentNet | ContextNet) -> AdamAndMuon:
    """Three groups: Adam for most parameters, Adam for the learned transform, and Muon for the convolutions' kernels.

    Muon (Jordan et al. 2024) is momentum, orthogonalised. Its group reads `muon_lr`, and the other two read `lr`.
    """
    rotations = list(net.transform.parameters())
    kernels = net.kernels()
    special = {*rotations, *kernels}
    others = [parameter for parameter in net.parameters() if parameter not in special]
    return AdamAndMuon([others, rotations], kernels)


def lr_factor(cfg: Config, step: int) -> float:
    """The share of its peak that each learning rate has. A function of the step has no state to save."""
    remaining = 1 - step / cfg.steps
    warmup = step / 20
    decay = 0.01 + remaining / 0.62  # from 1 at 39% of the run to 0.01 at its end
    return min(warmup, 1, decay)


# ----------------------------------------------------------------------------------------------------------------------
# Training


def train(cfg: Config, world: World) -> None:
    """Learn the networks end to end, or go on learning them."""
    cfg, setup = set_up_photo_codec(cfg, world, PARTS)  # loads the tiles, and fills in the config's blanks
    tiles = setup.tiles
    gains = gains_at(tiles.train, setup.bpp, each=bool(cfg.bytes))  # (N,): at which they cost about that rate
    val_gains = gains_at(tiles.val, setup.bpp, each=bool(cfg.bytes))

    net: Any = setup.network()  # from PARTS, and with the weights of --checkpoint
    net.to(world.device, memory_format=torch.channels_last)
    optimizer = make_optimizer(net)

    # Each keyword's state_dict() is saved, and restored on resume. If you add a network or an optimiser, add it here.
    # `linear` is a fitted linear codec. It is saved only so that `evaluate` can score it as a baseline.
    run = Run(cfg, world, setup.metadata, net=net, linear=setup.linear, optimizer=optimizer)
    model = run.data_parallel(net)

    load = partial(training_batch, tiles=tiles.train, gains=gains, noise_size=net.noise_size(*cfg.tile), cfg=cfg)
    for step, micro_batches in run.batches_from(load, len(tiles.train)):
        factor = lr_factor(cfg, step)
        others, rotations, kernels = optimizer.param_groups
        others["lr"] = cfg.lr * factor
        rotations["lr"] = 2 * cfg.lr * factor
        kernels["muon_lr"] = cfg.muon_lr * factor

        for batch in micro_batches:  # just one, unless --micro-batch splits the batch
            distortion, rate, gain = losses(model, batch, cfg, world)  # plain `net` would skip DDP
            # An image's loss is about inverse to its gain. With --context, each is weighted by its gain over a typical
            # one, 0.05, so that low rates count as much as high ones.
            weight = gain / 0.05 if cfg.context else 1
            loss = (weight * (distortion + rate)).mean()
            run.backward(loss)
            run.log(loss=loss, kl_bpp=rate.mean() / math.log(2))

        grad_norm = run.step(optimizer, max_norm=1)
        run.log(grad_norm=grad_norm)

        if cfg.due(step, cfg.eval_every):
            prior: Any = setup.prior(net=net).prior  # with its weights rounded, as files will be coded with it
            run.log(**validate(prior.network(world.device), tiles.val, val_gains, cfg, world))
            write_coded_preview(prior, tiles.val, cfg.preview_path(step), world)
            run.log_image("samples", cfg.preview_path(step))

        run.save_if_due()  # in every step: after Ctrl-C or a signal, it saves and exits

    if not cfg.dry_run:  # also for a finished run, which may have been killed just before this
        write_prior(setup.prior(net=net), cfg, world)


@torch.no_grad()
def validate(net: Any, tiles: Tensor, gains: Tensor, cfg: Config, world: World) -> dict[str, float]:
    """The loss on the held-out tiles, and the PSNR and rate that it predicts. Each has the same noise every time."""

    def scores_of(indices: range) -> Tensor:
        mine = list(indices)
        rngs = generators(indices, "validation")
        inputs = network_inputs(tiles[mine] / 255, gains[mine], rngs, net.noise_size(*cfg.tile), cfg)
        batch = tuple(tensor.to(world.device) for tensor in inputs)
        distortion, rate, gain = losses(net, batch * 2 if cfg.tuned else batch, cfg, world)
        distortion, rate, gain = (values[: len(mine)] for values in (distortion, rate, gain))  # those for PSNR
        mse = 2 / 3 * distortion * gain**2  # of the tile itself
        psnr = -10 * mse.clamp(min=1e-10).log10()
        return torch.stack([distortion + rate, psnr, rate / math.log(2)], dim=1).cpu()

    scores = torch.cat(world.map(scores_of, len(tiles), 16))  # the ranks share the work
    loss, psnr, kl_bpp = scores.double().mean(dim=0).tolist()
    return {"val_loss": loss, "val_psnr_estimate": psnr, "val_kl_bpp": kl_bpp}


# ----------------------------------------------------------------------------------------------------------------------
# The other commands. They are those of run_inr_compress.py, with this script's networks.


def encode(cfg: commands.EncodeConfig, world: World) -> None:
    """Compress images to .inr files. The same command goes on where it stopped."""
    commands.write_encoded(cfg, world, PARTS)


def decode(cfg: commands.DecodeConfig, world: World) -> None:
    """Turn .inr files into PNGs. That takes the prior and nothing else, and gives the same pixels everywhere."""
    commands.write_decoded(cfg, world, PARTS)


def evaluate(cfg: commands.EvaluateConfig, world: World) -> None:
    """Encode images, decode the files, and score them beside the usual codecs and a linear model at equal size."""
    commands.write_scores(cfg, world, PARTS)


def main() -> None:
    """Read the command line, and run the command that it names (else `train`) on every rank."""
    run_command([train, encode, decode, evaluate], PRESETS, commands.PHOTO_CODEC_FLAGS)


if __name__ == "__main__":
    main()
