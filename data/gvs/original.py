"""The flags of github.com/tedyhabtegebrial/gvsnet that need more than another name."""

from collections.abc import Mapping
from typing import Any

from common.config import convert
from common.errors import warn

SWITCHES = {"no_vgg_loss": ("lambda_vgg", 0), "no_ganFeat_loss": ("lambda_feat", 0), "use_vae": ("vae", False)}


def translate(layer: Mapping[str, Any], settled: Mapping[str, Any]) -> dict[str, Any]:
    """Rewrite one source's settings. Its two training scripts are told apart by --pre_trained_sun."""
    ours = dict(layer)
    for old, (name, value) in SWITCHES.items():
        if convert(ours.pop(old, False), bool, f"--{old}"):
            ours[name] = value
    if ours.get("dataset") == "carla_samples":
        ours |= {"dataset": "folders", "classes": "carla"}
    if ours.get("movement_type") == "horizontal":
        ours["movement_type"] = "lateral"
    if "gpu_id" in ours:
        ours["device"] = "cpu" if convert(index := ours.pop("gpu_id"), int, "--gpu_id") < 0 else index
    if ours.get("d_step_per_g") in (1, "1"):
        del ours["d_step_per_g"]
    if "stereo_baseline" in ours:
        warn(f"--stereo_baseline {ours.pop('stereo_baseline')} is ignored: the baseline comes from the data")
    if "num_epochs" in ours:
        epochs = ours.pop("num_epochs")
        second = ours.get("pre_trained_sun") or settled.get("pre_trained_sun")
        ours |= {"epochs": epochs} if second else {"sun_epochs": epochs, "stop_after_sun": True}
    return ours
