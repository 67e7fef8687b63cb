"""The flags that decide how any command reads its files. `launch` sets them for the process, and data/ looks here.

They are not arguments, because a user's `Dataset` calls `open_rgb(file)` with no config at hand, and its run must
still get the pixels that it began with. Outside a command they keep their defaults.
"""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.config import DATA_VERSION, Options, RunConfig, convert
from common.runtime.run_record import last_start
from common.world import World


@dataclass
class Reading:
    """The defaults are those of a notebook."""

    colour_profiles: bool = True
    image_bits: int | None = None
    data_version: int = DATA_VERSION  # a stored run resumes only on the pixels and the splits that it began with
    dry_run: bool = False  # no cache is written
    cache_dir: Path | None = None
    start_id: str | None = None  # in training: the same on all ranks, and another at each start
    is_restart: bool = False  # of a run that has read its data before

    def follow(self, cfg: Options) -> None:
        """Take a command's flags."""
        self.colour_profiles = cfg.colour_profiles is not False
        self.image_bits = cfg.image_bits
        self.data_version = cfg.data_version if isinstance(cfg, RunConfig) else DATA_VERSION
        self.dry_run = cfg.dry_run
        self.cache_dir = getattr(cfg, "cache_dir", None)

    def begin_training(self, cfg: RunConfig, world: World) -> None:
        """Call on all ranks."""
        self.start_id, self.is_restart = world.from_main(lambda: (uuid.uuid4().hex, bool(last_start(cfg.run_dir))))

    def as_in_training(self, cfg: Options, training: Mapping[str, Any]) -> None:
        """For a command that reads a model's own data again: do it as `training` did, unless a flag says otherwise."""
        if training:
            stored = stored_reading(training)
            self.data_version = stored["data_version"]
            if cfg.colour_profiles is None:
                self.colour_profiles = stored["colour_profiles"] is not False
        self.image_bits = cfg.image_bits or training.get("image_bits")

    @property
    def cache_key(self) -> str:
        """What a cache of decoded images, or of results from them, must add to its key."""
        return f"{self.colour_profiles} {self.image_bits} {self.data_version}"


settings = Reading()


def stored_reading(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with which a stored run read its data. A config that lacks one is from before it existed."""
    return {
        "colour_profiles": convert(config.get("colour_profiles", False), bool | None, "colour_profiles"),
        "data_version": convert(config.get("data_version", 1), int, "data_version"),
    }
