"""The real data that goes with a trained model: to score it against, and to take conditions from."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from common.config import field_types
from common.errors import InputError
from common.runtime import reading
from common.world import World
from data.image_sets.dataset import DataSpec, ImageData, ImageSet
from pipelines.ddpm.model import Model
from pipelines.ddpm.options import SamplerOptions
from pipelines.loading import is_training_data, stored_config


def real_data(cfg: SamplerOptions, model: Model, data_dir: Path | None, world: World) -> ImageData:
    """`data_dir`, or else the model's training data, prepared as in training."""
    settings = dict(model.training)
    settings["skip_unreadable"] = cfg.skip_unreadable or settings.get("skip_unreadable", False)
    if _is_other_data(data_dir, model):
        settings |= {"data_dir": data_dir, "only_to_score": True, "hold_out": True}
    else:
        reading.settings.as_in_training(cfg, model.training)
    if cfg.cache_dir:
        settings["cache_dir"] = cfg.cache_dir
    channels, height, width = model.pixel_shape
    if model.parts.load_data is None:
        return DataSpec.of(settings).load(height, channels, None if width == height else width)

    if data_dir and "data_dir" not in field_types(model.parts.config):
        raise InputError("this script loads its own data, and its config has no data_dir: leave out --data-dir")
    data = model.parts.load_data(stored_config(model.parts.config, settings), world)
    if model.decoding is not None and not data.train.has_pixels and data.train.clean_shape == model.arch.image_shape:
        data = model.decoder(world.device).applied_to(data)
    if not data.train.has_pixels or data.train.image_shape != model.pixel_shape:
        raise InputError(f"the samples in {data.name} are not of the kind and the size that this model learned")
    return data


def images_for_conditions(cfg: SamplerOptions, model: Model, world: World) -> ImageSet:
    """The test images; or all of another --data-dir that has no splits, in the order of their names."""
    data = real_data(cfg, model, cfg.data_dir, world)
    if (
        _is_other_data(cfg.data_dir, model)
        and not data.has_test_split
        and data.train.cached.checksum == data.test.cached.checksum
    ):
        return replace(data.train, rows=np.union1d(data.train.rows, data.test.rows))
    return data.test


def _is_other_data(data_dir: Path | None, model: Model) -> bool:
    return data_dir is not None and not is_training_data(data_dir, model.training)
