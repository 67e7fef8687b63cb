"""Two scripts make priors, COMBINER's and the photo codec's. This is what each accepts of the other's files.

Stored runs may come from one script that trained both. Their config.yaml names its `model` and holds the settings of
both, and their checkpoints carry COMBINER's script's name.
"""

from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from common.config import Options, RunConfig
from common.errors import InputError
from common.old_flags import OldFlags, Settings
from common.world import World
from pipelines.loading import ScriptCheck, made_by_this_script

Config = TypeVar("Config", bound=RunConfig)

COMBINER = "run_inr_compress"
PHOTO_CODEC = "train_photo_codec"
FILES = {"combiner": f"{COMBINER}.py", "latent": f"examples/{PHOTO_CODEC}.py"}  # by `model`

# What such a config.yaml holds for one model alone.
ONLY_FOR = {
    "latent": {"context", "width", "depth", "tiles", "gain_spread", "muon_lr"},
    "combiner": {
        *("block_bits", "block_size", "candidate_seed", "whole", "features", "frequencies", "hidden", "layers"),
        *("w0", "c", "spread", "linear_map", "encodings", "latents", "shared_lr", "map_lr", "beta", "centre_lr"),
        *("scale_lr", "update_every", "pixel_share", "val_steps"),
    },
}


def settings_for(model: str, settings: Settings, _earlier: Settings) -> dict[str, Any]:
    """One source's settings for the script that trains this `model`. Those of the other's run are refused."""
    if "model" not in settings:
        return dict(settings)
    named = str(settings["model"]).lower()
    if named not in FILES:
        raise InputError(f"--model must be {model}, not {settings['model']!r}")
    if named != model:
        raise InputError(f"--model {named} is trained by {FILES[named]}: give that script the same flags")
    other_model = "latent" if model == "combiner" else "combiner"
    unused = {"model", *ONLY_FOR[other_model]}
    return {name: value for name, value in settings.items() if name not in unused}


PHOTO_CODEC_FLAGS = {"train": OldFlags({"model": "model"}, partial(settings_for, "latent"))}


def with_stored_runs(cfg: Config, world: World) -> Config:
    """The photo codec's config, so that it also resumes its runs under the other name. A user's copy does not."""
    return replace(cfg, made_by=COMBINER) if world.script == PHOTO_CODEC and cfg.made_by is None else cfg


def either_script(check: ScriptCheck, script: str | None) -> ScriptCheck:
    """`check`, but both scripts have the same decoders, so each takes the other's priors."""

    def check_unless_ours(maker: str | None, origin: str) -> None:
        if not {maker, script} <= {COMBINER, PHOTO_CODEC}:
            check(maker, origin)

    return check_unless_ours


def prior_check(cfg: Options, world: World) -> ScriptCheck:
    """For a command: whose priors it takes."""
    return either_script(made_by_this_script(cfg, world), world.script)
