"""What train_ddpm.py needs round its loop: its data and first weights, and the previews of a validation.

`cfg` is the script's `Config` throughout.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from common.errors import InputError, warn
from common.world import World
from data.image_sets.dataset import DataSpec, ImageData
from data.images import write_image
from data.images.grids import enlarged_grid
from data.remembered import cache_folder
from models.ddpm.diffusion import Process
from models.ddpm.unet import Architecture, best_layout, levels_at
from models.similarity import statistics
from pipelines.ddpm.decoding import Decoding, decoder_for
from pipelines.ddpm.drawing import CHOOSING_SEED, Drawing, conditions_from, drawing_of
from pipelines.ddpm.features import cached_features, distance_from, load_feature_net
from pipelines.ddpm.model import Model, Parts, check_parts, load_model
from pipelines.ddpm.options import SamplerOptions
from pipelines.ddpm.trial import refuse_other_inputs
from pipelines.loading import Config, load_weights, starting_point

PREVIEW_IMAGES = 16


class Previews:
    """A grid of samples and, with --frechet-samples, their distance from the held-out images. Use on all ranks."""

    def __init__(self, cfg: Any, data: ImageData, model: Model, world: World) -> None:
        self._cfg = cfg
        self._model = model
        self._world = world
        self._images = data.held_out if len(data.held_out) else data.train  # for a condition of the script's own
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

    def drawing(self, net: nn.Module, seed: int, count: int) -> Drawing:
        """Of `count` samples, with the script's sampler and its default settings."""
        model = self._model
        conditions = None if model.condition_shape is None else conditions_from(self._images.subset(count), model)
        return drawing_of(model, SamplerOptions(seed=seed), self._world, conditions, (net, None))

    def draw(self, net: nn.Module, step: int) -> dict[str, float]:
        """Write this step's preview, from the same noise every time. Returns any scores, for the log."""
        cfg = self._cfg
        scores = {"val_frechet": self._frechet_distance(net)} if cfg.frechet_samples else {}
        drawing = self.drawing(net, cfg.seed, PREVIEW_IMAGES)
        images = torch.cat(self._world.map(drawing, PREVIEW_IMAGES, cfg.micro_batch or PREVIEW_IMAGES))
        if self._world.is_main:
            write_image(cfg.preview_path(step), enlarged_grid(images))
        return scores

    def _frechet_distance(self, net: nn.Module) -> float:
        count = self._cfg.frechet_samples
        drawing = self.drawing(net, CHOOSING_SEED, count)
        return distance_from(
            self._reference, lambda indices: self._net(drawing(indices)), count, self._batch, self._world
        )


@dataclass(frozen=True)
class Setup:
    """What a run starts from."""

    data: ImageData  # `train` and `held_out` are its image sets
    arch: Any  # an Architecture; for a flow, Shapes
    process: Any  # a Process: T, the noise schedule, and what the network predicts
    net: nn.Module  # on this rank's device
    previews: Previews
    metadata: dict[str, Any]  # for `Run`
    best_by: str | None  # the logged score that chooses best.pt


def set_up(cfg: Config, world: World, parts: Parts) -> tuple[Config, Setup]:
    """Load the data and build the network, new or from --checkpoint. The config comes back with no blanks."""
    flags: Any = cfg
    if flags.channels == 2:
        raise InputError("--channels must be 1 or 3")
    check_validation_flags(cfg)

    pretrained = None
    channels = flags.channels  # None leaves it to the data
    if flags.checkpoint:
        source = starting_point(cfg, flags.checkpoint)
        pretrained = load_model(source, flags.image_size, parts=parts, image_width=flags.image_width)
        check_parts(pretrained)
        assert pretrained.process is not None
        arch = pretrained.arch
        process = pretrained.process
        channels = arch.channels
    else:
        arch = _architecture(flags, world)
        process = Process(flags.timesteps, flags.schedule, flags.prediction)

    if parts.load_data is None:
        with suppress(RuntimeError), torch.device("meta"):  # sizes that it refuses, before the data's long decoding
            parts.build_network(arch, _as_used(flags, arch, process))
        data = DataSpec.of(cfg.to_dict()).load(arch.image_size, channels, arch.image_width)
    else:
        data = parts.load_data(cfg, world)
    data, decoding = with_decoding(data, cfg, parts, world)
    if data.train.values is not None:
        process = replace(process, clip=False)  # floats may lie beyond [-1, 1]

    channels, height, width = data.train.clean_shape
    classes = classes_to_learn(flags.conditional, data, arch.classes, world)
    arch = replace(arch, image_size=height, image_width=None if width == height else width, channels=channels)
    arch = replace(arch, dropout=flags.dropout, classes=classes)
    cfg = _as_used(flags, arch, process, None if parts.load_data is None else data).resolved(
        len(data.train), world.size
    )

    net: Any = parts.build_network(arch, cfg)
    if pretrained:  # a layer that the checkpoint lacks, such as a new label embedding, keeps its fresh weights
        weights = net.state_dict() | pretrained.weights_for(arch.classes)
        load_weights(net, weights, pretrained.origin)
    net.to(world.device, memory_format=best_layout(world.device, cfg.compile))
    model = Model({}, arch, process, str(cfg.run_dir), training=cfg.to_dict(), parts=parts, decoding=decoding)
    return cfg, setup_of(model, net, data, cfg, world)


def check_validation_flags(cfg: Any) -> None:
    """Call before the data is loaded."""
    if cfg.best_by == "frechet" and not cfg.frechet_samples:
        raise InputError("--best-by frechet needs --frechet-samples, such as 1000")


def with_decoding(data: ImageData, cfg: Any, parts: Parts, world: World) -> tuple[ImageData, Decoding | None]:
    """The data with pixels, if it had only floats, and how the network's samples will get theirs."""
    with torch.random.fork_rng(devices=[]):  # the network's first weights do not depend on a decoder
        decode = parts.build_decoder(cfg, world.device) if parts.build_decoder else None
        decoder = decoder_for(data, decode, world.device)
    data = decoder.applied_to(data)
    world.print(str(data))
    return data, decoder.decoding


def setup_of(model: Model, net: nn.Module, data: ImageData, cfg: Any, world: World) -> Setup:
    """`model` describes the new network `net`, but for its condition."""
    if model.parts.condition is not None:
        labels = data.train.labels(range(1))
        condition = model.parts.condition(data.train.clean(range(1)), labels, cfg)
        is_class = condition is labels and labels.ndim == 1 and not labels.is_floating_point()
        model = replace(model, condition_shape=None if is_class else tuple(condition.shape[1:]))

    previews = Previews(cfg, data, model, world)
    trial = previews.drawing(net, cfg.seed, 1).trial
    if trial is not None:
        refuse_other_inputs(net, trial)
    metadata = data.metadata | model.metadata | previews.metadata
    has_score = cfg.best_by == "frechet" or min(cfg.val_images, len(data.held_out)) > 0
    best_by = f"val_{cfg.best_by}" if has_score else None
    return Setup(data, model.arch, model.process, net, previews, metadata, best_by)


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


def classes_to_learn(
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


def _as_used(cfg: Any, arch: Architecture, process: Process, own_data: ImageData | None = None) -> Any:
    """What was really used goes into config.yaml, and a resume is checked against it."""
    channels, height, width = own_data.train.image_shape if own_data else arch.image_shape
    has_floats = own_data is not None and own_data.train.values is not None
    return replace(
        cfg,
        image_size=height,
        image_width=None if width == height else width,
        channels=channels,
        conditional=bool(arch.classes),
        flip=(channels == 3 and not has_floats) if cfg.flip is None else cfg.flip,
        widths=arch.widths,
        blocks=arch.blocks,
        attention_at=arch.attention_at,
        groups=arch.groups,
        timesteps=process.timesteps,
        schedule=process.schedule,
        prediction=process.prediction,
    )
