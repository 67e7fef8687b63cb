"""The flags of github.com/tedyhabtegebrial/gvsnet, in our terms. Its three scripts share them."""

from dataclasses import fields
from typing import Any

from common.config import convert
from common.errors import warn
from common.old_flags import OldFlags, Settings
from models.gvs.architecture import Architecture

# Those that only need another name.
RENAMED = {
    "data_path": "data_dir",
    "logging_path": "run_dir",
    "batch_size": "batch_per_rank",
    "num_D": "num_d",
    "n_layers_D": "n_layers_d",
    "norm_D": "norm_d",
    "norm_E": "norm_e",
    "image_log_interval": "eval_every",
}
RENDERING = {
    "pre_trained_gvsnet": "checkpoint",
    "movement_type": "path",
    "style_path": "style",
    "output_path": "output",
}

# Its switches: the setting of ours that each stands for, and its value. Its --use_vae turns sampling off.
SWITCHES = {"no_vgg_loss": ("lambda_vgg", 0), "no_ganFeat_loss": ("lambda_feat", 0), "use_vae": ("vae", False)}

# Accepted, and ignored with a warning unless `translate` takes them first.
OTHERS = dict.fromkeys(
    [
        *SWITCHES,
        "num_epochs",
        "gpu_id",
        "stereo_baseline",
        "mode",
        "ngpu",
        "slurm",
        "port",
        "d_step_per_g",
        "norm_G",
        "netD",
        "init_type",
        "init_variance",
        "aspect_ratio",
        "output_nc",
        "num_out_channels",
        "no_instance",
        "use_instance_mask",
        "contain_dontcare_label",
    ]
)

# Its demo needs these, where our checkpoint knows them.
KNOWN_TO_CHECKPOINT = dict.fromkeys(
    [*RENAMED, "dataset", "pre_trained_sun", *(spec.name for spec in fields(Architecture))]
)


def translate(settings: Settings, earlier: Settings) -> dict[str, Any]:
    """Rewrite those settings of one source that need more than another name."""
    ours = dict(settings)
    for old, (name, value) in SWITCHES.items():
        if convert(ours.pop(old, False), bool, f"--{old}"):
            ours[name] = value
    if ours.get("dataset") == "carla_samples":
        ours |= {"dataset": "folders", "classes": "carla"}
    if ours.get("movement_type") == "horizontal":
        ours["movement_type"] = "lateral"
    if "gpu_id" in ours:
        gpu = ours.pop("gpu_id")
        ours["device"] = "cpu" if convert(gpu, int, "--gpu_id") < 0 else gpu
    if ours.get("d_step_per_g") in (1, "1"):  # which is what we do
        del ours["d_step_per_g"]
    if "stereo_baseline" in ours:
        warn(f"--stereo_baseline {ours.pop('stereo_baseline')} is ignored: the baseline comes from the data")

    # It has a training script for each stage, and only the second takes --pre_trained_sun.
    if "num_epochs" in ours:
        epochs = ours.pop("num_epochs")
        if ours.get("pre_trained_sun") or earlier.get("pre_trained_sun"):
            ours["epochs"] = epochs
        else:
            ours |= {"sun_epochs": epochs, "stop_after_sun": True}
    return ours


OLD_FLAGS = {
    "train": OldFlags({**OTHERS, **dict.fromkeys(RENDERING), **RENAMED}, translate),
    "prepare": OldFlags({}, translate),
    "render": OldFlags({**OTHERS, **KNOWN_TO_CHECKPOINT, **RENDERING, "data_path": "data_dir"}, translate),
    "evaluate": OldFlags({}, translate),
}
