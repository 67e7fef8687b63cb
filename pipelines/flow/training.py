"""What examples/train_flow.py needs round its loop: its data and its first weights. `cfg` is the script's `Config`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from common.errors import InputError
from common.runtime.files import must_exist, name_of
from common.world import World
from data.image_sets.dataset import DataSpec, ImageData
from data.image_sets.float_arrays import float_splits
from models.flow.jit import Shapes
from pipelines.ddpm.model import Model, Parts
from pipelines.ddpm.training import Setup, check_validation_flags, classes_to_learn, setup_of, with_decoding
from pipelines.flow.latents import as_latents
from pipelines.flow.vae import load_vae
from pipelines.loading import Config

__all__ = ["as_latents", "load_vae", "read_data", "set_up"]


def read_data(cfg: Any) -> ImageData:
    """--data-dir: images in any layout that train_ddpm.py takes, at --image-size; or arrays of floats, as they are."""
    spec = DataSpec.of(cfg.to_dict())
    if spec.data_dir is not None:
        must_exist(spec.data_dir, "--data-dir")
        splits = float_splits(spec.data_dir)
        if splits is not None:
            return spec.split(name_of(spec.data_dir), splits)
    return spec.load(cfg.image_size, 3 if cfg.vae else cfg.channels, cfg.image_width)


def set_up(cfg: Config, world: World, parts: Parts) -> tuple[Config, Setup]:
    """Load the data and build the network. The config comes back with no blanks."""
    flags: Any = cfg
    check_validation_flags(cfg)
    if flags.channels == 2:
        raise InputError("--channels must be 1 or 3")
    if flags.vae and Path(flags.vae).is_dir():  # so that other commands find it from any folder
        flags = replace(flags, vae=str(Path(flags.vae).absolute()))

    data = parts.load_data(flags, world) if parts.load_data else read_data(flags)
    is_photos = data.train.has_pixels and data.channels == 3
    data, decoding = with_decoding(data, flags, parts, world)
    conditional = bool(data.classes) if flags.conditional is None else flags.conditional
    channels, height, width = data.train.clean_shape
    shapes = Shapes(
        height, channels, classes_to_learn(conditional, data, (), world), None if width == height else width
    )

    channels, height, width = data.train.image_shape
    cfg = replace(
        flags,
        image_size=height,
        image_width=None if width == height else width,
        channels=channels,
        conditional=conditional,
        flip=is_photos if flags.flip is None else flags.flip,
    ).resolved(len(data.train), world.size)

    net = parts.build_network(shapes, cfg).to(world.device)
    model = Model({}, shapes, None, str(cfg.run_dir), training=cfg.to_dict(), parts=parts, decoding=decoding)
    setup = setup_of(model, net, data, cfg, world)
    if flags.vae:
        setup.metadata["the checksum of the autoencoder"] = load_vae(flags.vae, world.device).checksum
    return cfg, setup
