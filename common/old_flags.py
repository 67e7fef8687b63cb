"""Accepting the flags and config files of another code base, such as a paper's original."""

from collections.abc import Callable, Mapping
from typing import Any

Settings = Mapping[str, Any]  # values by name, from one source: a config file, the flags, or --set
Translate = Callable[[Settings, Settings], Settings]  # (one source's settings, the values from earlier sources)


def unchanged(settings: Settings, _earlier: Settings) -> Settings:
    """The translation of a command whose old flags need nothing but another name."""
    return settings


class OldFlags(dict[str, str | None]):
    """How one command reads them: each old name, with the name of the field that it sets.

    A name that maps to None is accepted, and ignored with a warning. One such as "-c" is a short flag, and one with
    dots is a nested key of a config file. `translate` runs first, for settings that need more than another name.
    """

    def __init__(self, names: Mapping[str, str | None], translate: Translate = unchanged) -> None:
        super().__init__(names)
        self.translate = translate
