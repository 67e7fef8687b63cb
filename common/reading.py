"""The flags that decide how any command reads its files. `launch` sets them for the process, and data/ looks here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from common.config import Options


@dataclass
class Reading:
    """The defaults are those of a notebook."""

    colour_profiles: bool = True
    image_bits: int | None = None
    dry_run: bool = False  # no cache is written

    def follow(self, cfg: Options) -> None:
        """Take a command's flags."""
        self.colour_profiles = cfg.colour_profiles is not False
        self.image_bits = cfg.image_bits
        self.dry_run = cfg.dry_run

    def as_in_training(self, cfg: Options, training: Mapping[str, Any]) -> None:
        """For a command that reads a model's own data again: do it as `training` did, unless a flag says otherwise."""
        if training and cfg.colour_profiles is None:
            self.colour_profiles = training.get("colour_profiles", False) is not False  # older runs ignored them
        self.image_bits = cfg.image_bits or training.get("image_bits")

    @property
    def cache_key(self) -> str:
        """What a cache of decoded images must add to its key. It is empty for the way that older caches were made."""
        return f"{self.colour_profiles} {self.image_bits}" if self.colour_profiles or self.image_bits else ""


settings = Reading()
