"""Released code that no script uses any more, kept for users' programs. pipelines/moved.py gives its old names."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.errors import InputError
from common.world import World
from data.image_sets import ImageSet
from pipelines.ddpm.features import FeatureNet, cached_features
from pipelines.gifs.generate import is_our_mesh
from pipelines.holo.plateau import Plateau

GIFS_STRAY = 6  # times the usual distance to its neighbours, from which a point got a warning
INR_SHORT_FLAGS = {"-c": "--config", "--config_path": "--config", "--config-path": "--config", "-p": "--port-offset"}
INR_COMBINER_ONLY = (
    "whole features frequencies hidden layers w0 c spread beta centre_lr scale_lr update_every pixel_share val_steps "
    "block_bits block_size candidate_seed"
)
INR_ONLY_FOR = {"combiner": INR_COMBINER_ONLY.split(), "latent": ["width", "depth", "tiles", "gain_spread", "muon_lr"]}
INR_NOT_FOR = {
    "COMBINER": "side_steps beam",
    "latent": "refine_steps lr adjust_every adjust_most slack a_star block_bits block_size candidate_seed",
}


def inr_long_flags(argv: Sequence[str]) -> list[str]:
    """A command line with COMBINER's short flags written out."""
    words = []
    for word in argv:
        name, equals, value = word.partition("=")
        words.append(INR_SHORT_FLAGS.get(name, name) + equals + value)
    return words


def ddpm_real_features(net: FeatureNet, images: ImageSet, cache: Path, batch: int, world: World) -> Tensor | None:
    """`cached_features`, on every rank."""
    features = cached_features(net, images, cache, batch, world)
    return world.from_main(lambda: features)


def unquoted(line: str) -> str:
    """Without quotes, and without the commas that they protect. Raises ValueError if one could mean two things."""

    def cell(quoted: re.Match[str]) -> str:
        text = quoted[1]
        if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text) and not re.search("[;\t]", line):
            raise ValueError(f'"{text}" may have a decimal comma or a thousands comma: save plain numbers')
        if re.fullmatch(r"-?\d+,\d+", text):
            return text.replace(",", ".")
        return text if quoted[0] == line.strip() else text.replace(",", "")

    plain = re.sub(r'"([^"]*)"', cell, line) if '"' in line else line
    return plain.replace("\N{MINUS SIGN}", "-")


def gifs_check_outputs(paths: list[Path]) -> None:
    """Refuse to replace a mesh that train_gifs.py did not write."""
    for path in filter(Path.is_file, paths):
        if not is_our_mesh(path):
            raise InputError(f"{path} is there, and train_gifs.py did not write it: choose another --output")


class HoloSchedule(Plateau):
    """Both of train_holo.py's learning-rate schedules in one object."""

    def __init__(self, optimizer: torch.optim.Optimizer, cfg: Any, epoch: int, world: World) -> None:
        super().__init__(optimizer, cfg.patience, epoch, world)
        self.group = optimizer.param_groups[0]
        self.cfg = cfg

    def start(self, step: int) -> float:
        """Set this step's learning rate, and return it."""
        if self.cfg.lr_decay == "linear":
            progress = (step - 0.5) / self.cfg.steps
            self.group["lr"] = self.cfg.lr * min(progress / 0.03, 1, (1 - progress) / 0.6)
        return self.group["lr"]

    def finish(self, step: int, loss: Tensor) -> None:
        """Note this step's loss."""
        if self.cfg.lr_decay == "plateau":
            self.step(step, loss)


def gvs_learning_rate(peak: float, step: int, before: int, last: int) -> float:
    """Constant for half of the steps after `before`, then falling to 0 just after the `last`."""
    return peak * min(1, 2 - 2 * (step - before - 0.5) / (last - before))
