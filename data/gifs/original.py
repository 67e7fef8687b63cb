"""The settings and the weights of github.com/jianglongye/gifs, in our terms."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from common.config import convert


def translate(layer: Mapping[str, Any], _settled: Mapping[str, Any]) -> dict[str, Any]:
    """Rewrite one source's settings: an experiment's name, given or made up as the original does, is a run folder."""
    ours = {f"n_{split}": None for split in ("val", "test") if f"r_{split}" in layer} | dict(layer)  # or a count wins
    name, lists = ours.pop("exp_name", None), [ours.get(key) for key in ("sample_ratio", "sample_std_dev")]
    if name is None and ours.get("data_dir") and all(isinstance(values, list) for values in lists):
        ratios, sigmas = ("".join(f"{x}_" for x in convert(values, tuple[float, ...], "a list")) for values in lists)
        folder = str(ours["data_dir"]).rpartition("/")[2]
        name = f"data-{folder}dist-{ratios}sigmas-{sigmas}res-{ours.get('input_res', 256)}"
    if name is not None:
        ours.setdefault("run_dir", Path("experiments") / convert(name, str, "--exp-name"))
    return ours


def _layer_names() -> dict[str, str]:
    names = {"conv_in": "stages.0.0", "conv_in_bn": "stages.0.2"}
    for index in range(5):
        stage = f"stages.{index + 1}"
        names |= {f"conv_{index}": f"{stage}.0", f"conv_{index}_1": f"{stage}.2", f"conv{index}_1_bn": f"{stage}.4"}
    for prefix, head in (("fc", "distance_head"), ("gifs_fc", "flag_head")):
        names |= {f"{prefix}_{index}": f"{head}.layers.{index}" for index in range(4)} | {
            f"{prefix}_out": f"{head}.out"
        }
    return names


def renamed(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Its state dict as `GridNet`'s. Its heads are convolutions of size 1, where ours are linear layers."""
    names, ours = _layer_names(), {}
    for key, value in weights.items():
        layer, _, part = key.removeprefix("module.").partition(".")
        ours[f"{names[layer]}.{part}"] = value.squeeze(2) if value.ndim == 3 else value
    return ours
