"""What train_ddpm.py needs round its loop: its data and first weights, and the previews of a validation.

`cfg` is the script's `Config` throughout.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from common.errors import InputError, warn
from common.world import World
from data.image_sets.dataset import DataSpec, ImageData
from data.images import write_image
from data.images.grids import grid
from data.remembered import cache_folder
from models.ddpm.diffusion import Process
from models.ddpm.sampler import Sampler
from models.ddpm.unet import Architecture, best_layout, levels_at
from models.similarity import frechet_distance, statistics
from pipelines.ddpm.apply import draw_samples
from pipelines.ddpm.features import cached_features, load_feature_net, own_features, pooled_statistics
from pipelines.ddpm.model import Parts, load_model, model_metadata
from pipelines.loading import Config, load_weights, starting_point

PREVIEW_IMAGES = 16
FRECHET_SEED = -1  # the same noise every time, and not the noise that `evaluate` then reports on


class Previews:
    """A grid of samples and, with --frechet-samples, their distance from the held-out images. Use on all ranks."""

    def __init__(self, cfg: Any, data: ImageData, arch: Architecture, world: World) -> None:
        self._cfg = cfg
        self._arch = arch
        self._world = world
        self.metadata: dict[str, str] = {}  # a resumed run's scores must mean what its earlier ones did
        if not cfg.frechet_samples or cfg.dry_run:
            return
        if len(data.held_out) < 2:
            raise InputError(f"--frechet-samples needs held-out images, and there are {len(data.held_out)}")

        self._batch = cfg.micro_batch or 64
        with torch.random.fork_rng(devices=[]):
            self._net = load_feature_net(cfg.features, cfg.feature_weights, data, world)
        features = cached_features(self._net, data.held_out, cache_folder(cfg.cache_dir), self._batch, world)
        self._reference = world.from_main(lambda: statistics(features))  # type: ignore[arg-type]
        self.metadata = {"the network of the Frechet distance": self._net.name}

    def draw(self, sampler: Sampler, step: int) -> dict[str, float]:
        """Write this step's preview, from the same noise every time. Returns any scores, for the log."""
        cfg = self._cfg
        scores = {"val_frechet": self._frechet_distance(sampler)} if cfg.frechet_samples else {}
        draw = partial(draw_samples, sampler, self._arch, cfg.seed, self._world)
        images = torch.cat(self._world.map(draw, PREVIEW_IMAGES, cfg.micro_batch or PREVIEW_IMAGES))
        if self._world.is_main:
            write_image(cfg.preview_path(step), grid(images))
        return scores

    def _frechet_distance(self, sampler: Sampler) -> float:
        world = self._world
        count = self._cfg.frechet_samples
        draw = partial(draw_samples, sampler, self._arch, FRECHET_SEED, world)
        dimensions = len(self._reference[0])
        features = own_features(lambda indices: self._net(draw(indices)), count, dimensions, self._batch, world)
        drawn = pooled_statistics(features, count, world)
        return world.from_main(lambda: frechet_distance(drawn, self._reference))


@dataclass(frozen=True)
class Setup:
    """What a run starts from."""

    data: ImageData  # `train` and `held_out` are its image sets
    arch: Architecture
    process: Process  # T, the noise schedule, and what the network predicts
    net: nn.Module  # on this rank's device
    previews: Previews
    metadata: dict[str, Any]  # for `Run`
    best_by: str | None  # the logged score that chooses best.pt


def set_up(cfg: Config, world: World, parts: Parts) -> tuple[Config, Setup]:
    """Load the data and build the network, new or from --checkpoint. The config comes back with no blanks."""
    flags: Any = cfg
    if flags.channels == 2:
        raise InputError("--channels must be 1 or 3")
    if flags.best_by == "frechet" and not flags.frechet_samples:
        raise InputError("--best-by frechet needs --frechet-samples, such as 1000")

    pretrained = None
    channels = flags.channels  # None leaves it to the data
    if flags.checkpoint:
        source = starting_point(cfg, flags.checkpoint)
        pretrained = load_model(source, flags.image_size, image_width=flags.image_width)
        arch = pretrained.arch
        process = pretrained.process
        channels = arch.channels
    else:
        arch = _architecture(flags, world)
        process = Process(flags.timesteps, flags.schedule, flags.prediction)

    data = DataSpec.of(cfg.to_dict()).load(arch.image_size, channels, arch.image_width)
    world.print(str(data))
    classes = _classes_to_learn(flags.conditional, data, arch.classes, world)
    arch = replace(arch, channels=data.channels, dropout=flags.dropout, classes=classes)
    cfg = _as_used(flags, arch, process).resolved(len(data.train), world.size)

    net: Any = parts.build_network(arch, cfg)
    if pretrained:  # a layer that the checkpoint lacks, such as a new label embedding, keeps its fresh weights
        weights = net.state_dict() | pretrained.weights_for(arch.classes)
        load_weights(net, weights, pretrained.origin)
    net.to(world.device, memory_format=best_layout(world.device, cfg.compile))

    previews = Previews(cfg, data, arch, world)
    metadata = data.metadata | model_metadata(arch, process) | previews.metadata
    has_score = flags.best_by == "frechet" or min(flags.val_images, len(data.held_out)) > 0
    best_by = f"val_{flags.best_by}" if has_score else None
    return cfg, Setup(data, arch, process, net, previews, metadata, best_by)


def _architecture(cfg: Any, world: World) -> Architecture:
    """As the flags ask. 3 channels stand in until the data is loaded."""
    size = cfg.image_size or 32
    attention_levels = levels_at(cfg.attention_at, size, len(cfg.widths))
    arch = Architecture(size, cfg.channels or 3, cfg.widths, cfg.blocks, attention_levels, cfg.groups)
    if cfg.image_width != size:
        arch = replace(arch, image_width=cfg.image_width)
    missing = set(cfg.attention_at) - set(arch.attention_at)
    if missing and world.is_main:
        warn(f"--attention-at {min(missing)}: no level has that side at {size} px")
    return arch


def _classes_to_learn(
    conditional: bool | None, data: ImageData, known: tuple[str, ...], world: World
) -> tuple[str, ...]:
    """The data's classes, or none. `known` are those of the model that is fine-tuned."""
    if conditional and not data.classes:
        raise InputError(f"--conditional needs labels, and {data.name} has none: put each class in a folder of its own")
    if conditional is False or not (conditional or known):
        return ()
    lost = [name for name in known if name not in data.classes]
    if lost and world.is_main:
        warn(f"{data.name} lacks {len(lost)} of --checkpoint's classes, such as {lost[0]!r}: the new model drops them")
    return data.classes


def _as_used(cfg: Any, arch: Architecture, process: Process) -> Any:
    """What was really used goes into config.yaml, and a resume is checked against it."""
    return replace(
        cfg,
        image_size=arch.image_size,
        image_width=arch.image_width,
        channels=arch.channels,
        conditional=bool(arch.classes),
        flip=(arch.channels == 3) if cfg.flip is None else cfg.flip,
        widths=arch.widths,
        blocks=arch.blocks,
        attention_at=arch.attention_at,
        groups=arch.groups,
        timesteps=process.timesteps,
        schedule=process.schedule,
        prediction=process.prediction,
    )
