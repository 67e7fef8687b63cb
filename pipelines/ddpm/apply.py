"""Drawing images from a trained model. Previews, `sample`, `evaluate` and the Python API all come through here."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.errors import InputError, did_you_mean, warn
from common.runtime import reading
from common.seeding import generators, randn
from common.world import World
from data.image_sets.dataset import DataSpec, ImageData
from models.ddpm.diffusion import to_pixels
from models.ddpm.sampler import Noise, Sampler, autoguided
from models.ddpm.unet import Architecture
from pipelines.ddpm.model import Model, guided_by
from pipelines.ddpm.options import SampleConfig, SamplerName, SamplerOptions
from pipelines.isolation import isolated
from pipelines.loading import is_training_data


class Pipeline:
    """A trained model on a device. `pipelines.ddpm.load` makes one."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model = model
        self.device = device
        self.net = model.network(device)
        self.classes = model.arch.classes

    @isolated
    def sample(
        self,
        count: int = 16,
        *,
        seed: int = 0,
        label: str | None = None,
        guidance: float = 1.0,
        sampler: SamplerName | None = None,
        steps: int | None = None,
        batch_size: int = 64,
        guide: "Pipeline | None" = None,
    ) -> Tensor:
        """uint8 (count, C, H, W) on the CPU: the images that the `sample` command draws in fp32 with these flags."""
        cfg = SampleConfig(  # it refuses what the flags would
            count=count,
            seed=seed,
            label=label,
            guidance=guidance,
            sampler=sampler,
            sample_steps=steps,
            batch_size=batch_size,
        )
        world = World(device=self.device)
        model = guided_by(self.model, guide.model) if guide else self.model
        chosen = _sampler_for(self.net, guide and guide.net, cfg, model, "dpm++")
        draw = partial(draw_samples, chosen, self.model.arch, cfg.seed, world, label=cfg.label)
        return torch.cat(world.map(draw, cfg.count or cfg.batch_size, cfg.batch_size))


def build_sampler(cfg: SamplerOptions, model: Model, world: World, default: str = "dpm++") -> Sampler:
    """The model's network on this rank's device, inside the sampler that the flags ask for."""

    def network_of(model: Model) -> Any:
        net = model.network(world.device, cfg.compile)
        return torch.compile(net) if cfg.compile else net

    if model.guide and cfg.guidance == 1 and world.is_main:
        warn("--guide changes nothing at --guidance 1: try 1.5 to 2.5")
    return _sampler_for(network_of(model), model.guide and network_of(model.guide), cfg, model, default)


def _sampler_for(net: Any, guide: Any, cfg: SamplerOptions, model: Model, default: str) -> Sampler:
    classes = model.arch.classes
    if not classes and (cfg.label is not None or (cfg.guidance != 1 and guide is None)):
        raise InputError("--label and --guidance need a model that was trained with --conditional; or see --guide")
    if cfg.label is not None and cfg.label not in classes:
        raise InputError(f"no class {cfg.label!r}{did_you_mean(cfg.label, classes)} among {', '.join(classes[:20])}")

    # A model's own variance is meant for taking every step. With fewer, the large one leaves noisy images.
    method = cfg.sampler or default
    takes_every_step = method == "ancestral" and cfg.sample_steps in (None, model.process.timesteps)
    own_variance = model.process.variance if takes_every_step and cfg.spacing != "logsnr" else "small"
    return model.parts.sampler(
        net if guide is None else autoguided(net, guide, cfg.guidance),
        model.process,
        method=method,
        steps=cfg.sample_steps,
        spacing=cfg.spacing,
        eta=cfg.eta,
        variance=cfg.variance or own_variance,
        guidance=cfg.guidance if guide is None else 1.0,
    )


def seeded_inputs(
    arch: Architecture, seed: int, world: World, indices: range, label: str | None
) -> tuple[Noise, Tensor | None]:
    """The noise and labels of these samples. They depend on the seed and the index alone, not on batches or ranks."""
    rngs = generators(indices, seed, "image")

    def noise() -> Tensor:
        return randn(rngs, *arch.image_shape).to(world.device)

    labels = labels_of(arch, indices, label)
    return noise, None if labels is None else labels.to(world.device)


def labels_of(arch: Architecture, indices: range, label: str | None) -> Tensor | None:
    """The classes of these samples: `label`, or else each in turn. None for an unconditional network."""
    if not arch.classes:
        return None
    labels = torch.tensor(indices) % len(arch.classes)
    return labels.fill_(arch.classes.index(label)) if label else labels


def draw_samples(
    sampler: Sampler, arch: Architecture, seed: int, world: World, indices: range, label: str | None = None
) -> Tensor:
    """The samples with these indices: uint8 (len(indices), C, H, W)."""
    noise, labels = seeded_inputs(arch, seed, world, indices, label)
    with world.autocast():
        return to_pixels(sampler.denoise(noise(), noise, labels))


def real_data(cfg: SamplerOptions, model: Model, data_dir: Path | None) -> ImageData:
    """`data_dir`, or else the model's training data, prepared as in training."""
    settings = dict(model.training)
    settings["skip_unreadable"] = cfg.skip_unreadable or settings.get("skip_unreadable")
    if data_dir and not is_training_data(data_dir, model.training):
        settings |= {"data_dir": data_dir, "only_to_score": True}
    else:
        reading.settings.as_in_training(cfg, model.training)
    if cfg.cache_dir:
        settings["cache_dir"] = cfg.cache_dir
    return DataSpec.of(settings).load(model.arch.image_size, model.arch.channels, model.arch.image_width)
