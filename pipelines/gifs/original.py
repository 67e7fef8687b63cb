"""The settings and the weights of github.com/jianglongye/gifs, in our terms."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from common.config import convert
from common.old_flags import OldFlags, Settings


def translate(settings: Settings, _earlier: Settings) -> dict[str, Any]:
    """Rewrite one source's settings: an experiment's name, given or made up as the original does, is a run folder."""
    ours = dict(settings)
    for split in ("val", "test"):
        if f"r_{split}" in ours:
            ours.setdefault(f"n_{split}", None)  # or a preset's count would overrule this share

    name = ours.pop("exp_name", None)
    if name is None:
        name = _made_up_name(ours)
    if name is not None:
        ours.setdefault("run_dir", Path("experiments") / convert(name, str, "--exp-name"))
    return ours


def _made_up_name(settings: Settings) -> str | None:
    """What the original calls an experiment whose config file gives no name."""
    ratios = settings.get("sample_ratio")
    sigmas = settings.get("sample_std_dev")
    if not (settings.get("data_dir") and isinstance(ratios, list) and isinstance(sigmas, list)):
        return None
    _, _, folder = str(settings["data_dir"]).rpartition("/")
    return f"data-{folder}dist-{_joined(ratios)}sigmas-{_joined(sigmas)}res-{settings.get('input_res', 256)}"


def _joined(numbers: list[Any]) -> str:
    return "".join(f"{number}_" for number in convert(numbers, tuple[float, ...], "a list"))


# Its four commands share one set of flags, so each of ours accepts them all. None: ignored, with a warning.
UNUSED = {"sample_std_dev": None, "sample_ratio": None, "num_sample_points_generation": None}
CHUNKS = {"num_chunks": None, "current_chunk": None}
TRAINING = {
    "batch_size": "batch_per_rank",
    "num_epochs": "epochs",
    "num_sample_points_training": "samples",
    "use_wandb": "wandb",
}
NOT_TRAINING = {**UNUSED, **dict.fromkeys(TRAINING), "lr": None, "optimizer": None, "exp_name": "exp_name"}

OLD_FLAGS = {
    "train": OldFlags({**UNUSED, **CHUNKS, **TRAINING, "exp_name": "exp_name"}, translate),
    "prepare": OldFlags(NOT_TRAINING, translate),
    "generate": OldFlags({**NOT_TRAINING, **CHUNKS}, translate),
    "evaluate": OldFlags({**NOT_TRAINING, **CHUNKS}, translate),
}


def _layer_names() -> dict[str, str]:
    """Our name for each of its layers."""
    names = {"conv_in": "stages.0.0", "conv_in_bn": "stages.0.2"}
    for index in range(5):
        stage = f"stages.{index + 1}"
        names[f"conv_{index}"] = f"{stage}.0"
        names[f"conv_{index}_1"] = f"{stage}.2"
        names[f"conv{index}_1_bn"] = f"{stage}.4"
    for prefix, head in (("fc", "distance_head"), ("gifs_fc", "flag_head")):
        for index in range(4):
            names[f"{prefix}_{index}"] = f"{head}.layers.{index}"
        names[f"{prefix}_out"] = f"{head}.out"
    return names


def renamed(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Its state dict as `GridNet`'s. Its heads are convolutions of size 1, where ours are linear layers."""
    names = _layer_names()
    ours = {}
    for key, value in weights.items():
        layer, _, part = key.removeprefix("module.").partition(".")
        ours[f"{names[layer]}.{part}"] = value.squeeze(2) if value.ndim == 3 else value
    return ours
