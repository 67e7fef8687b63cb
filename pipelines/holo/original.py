"""The flags and config files of github.com/VML-lambda/FlexMU, in our terms. Its units are ours."""

from pathlib import Path
from typing import Any

from common.config import convert
from common.errors import InputError, did_you_mean
from common.old_flags import OldFlags, Settings
from models.holo.optics import WAVELENGTHS

# The keys of its config files that only need another name. None: accepted, and ignored with a warning.
KEYS: dict[str, str | None] = {
    "training.epochs": "epochs",
    "training.lr0": "lr",
    "training.nbs": "nominal_batch",
    "data.channel": "channel",
    "data.flipud": "flip_ud",
    "data.fliplr": "flip_lr",
    "data.homography_res": "picture",
    "target.roi_res": "roi",
    "target.recon_scale": "scale",
    "target.target_res": None,
    "model.name": "model",
    "model.stage": None,
    "model.activation_init.name": "act_init",
    "model.activation_init.alpha": "act_init_alpha",
    "model.activation_init.beta": "act_init_beta",
    "model.activation_last.name": "act_last",
    "model.activation_last.alpha": "act_last_alpha",
    "model.activation_last.beta": "act_last_beta",
}

# The keys under propagation_config.forward and .backward: our name, and its type.
PROPAGATION = {
    "wavelength": ("wavelength", float),
    "prop_dist": ("distance", float),
    "field_res": ("slm", tuple[int, ...]),
    "feature_size": ("pitch", tuple[float, ...]),
    "isBandLimit": ("band_limit", bool),
    "isQE": ("padding", bool),
    "isMaskSmoothing": ("smooth_mask", bool),
}

# The switches of its Fourier filters: our name, and the key that holds the filter's size.
MASKS = {"isAperture": ("aperture", "aperture_size"), "isDCMasking": ("dc_stop", "dc_size")}

# Flags that name no setting of ours. `translate` takes them.
TRANSLATED = {"data": "data", "project": "project", "name": "name"}


def translate(settings: Settings, earlier: Settings) -> dict[str, Any]:
    """Rewrite those settings of one source that need more than another name."""
    ours = dict(settings)
    if "project" in ours or "name" in ours:
        run_dir = Path(ours.pop("project", "runs")) / ours.pop("name", "exp")
        ours.setdefault("run_dir", str(run_dir))
    if "data" in ours:
        ours.setdefault("data_dir", ours.pop("data"))
    for key in ("config", "data_dir"):
        if isinstance(ours.get(key), str):
            ours[key] = located(ours[key])
    for key in ours.keys() & {"pretrained_weight", "model.pretrained_weight"}:
        weights = ours.pop(key)
        says_none = str(weights).lower() in ("false", "no", "0", "")
        ours.setdefault("checkpoint", None if says_none else weights)
    switches = [convert(ours.pop(key), bool, key) for key in ("save_all_poh", "save_all_recon") if key in ours]
    if switches:
        ours["save_all"] = any(switches)
    if "data.homography_res" in ours and "fit" not in earlier:
        ours.setdefault("fit", "crop")  # it never resizes

    optics = _propagation(ours)
    if "data.image_res" in ours:
        slm = convert(ours.pop("data.image_res"), tuple[int, ...], "data.image_res")
        _agree(optics, "slm", slm, "data.image_res")
    if "wavelength" in optics or any(f"wavelength.{channel}" in ours for channel in "rgb"):
        optics["wavelength"] = _wavelengths(ours, earlier, optics.get("wavelength"))
    doubled = optics.keys() & ours.keys()
    if doubled:
        raise InputError(f"{min(doubled)} is also set by one of FlexMU's keys; keep one")
    return ours | optics


OLD_FLAGS = {
    "train": OldFlags(
        {
            **KEYS,
            **TRANSLATED,
            "batch_size": "global_batch",
            "nbs": "nominal_batch",
            "lr0": "lr",
            "pretrained_weight": "pretrained_weight",
            "sampling_interval": "eval_epochs",
            "save_period": "keep_epochs",
            "act_init_name": "act_init",
            "act_last_name": "act_last",
        },
        translate,
    ),
    "generate": OldFlags({}, translate),
    "reconstruct": OldFlags({}, translate),
    "evaluate": OldFlags(
        {**TRANSLATED, "weight": "checkpoint", "save_all_poh": "save_all", "save_all_recon": "save_all"}, translate
    ),
}


def located(name: str) -> str:
    """A bare YAML file name is looked for under data/ and config/. It stays as it is unless exactly one file has it."""
    if Path(name).name != name or not name.endswith((".yaml", ".yml")) or Path(name).exists():
        return name
    found = [path for folder in ("data", "config") for path in Path(folder).rglob("*.y*ml") if path.name == name]
    return str(found[0]) if len(found) == 1 else name


def _wavelengths(settings: dict[str, Any], earlier: Settings, propagated: float | None) -> list[Any]:
    """One table for r, g and b, so that a later change of channel changes the wavelength with it."""
    defaults = earlier.get("wavelength") or tuple(WAVELENGTHS.values())
    table = {}
    for index, channel in enumerate("rgb"):
        table[channel] = settings.pop(f"wavelength.{channel}", defaults[index % len(defaults)])
    channel = str(settings.get("data.channel") or earlier.get("channel") or "g").lower()
    if propagated is not None and channel in table:
        table[channel] = propagated
    return list(table.values())


def _propagation(settings: dict[str, Any]) -> dict[str, Any]:
    """Take both directions' keys out of `settings`. They describe one display, so they must agree."""
    optics: dict[str, Any] = {}
    for direction in ("forward", "backward"):
        prefix = f"propagation_config.{direction}."
        keys = {key.removeprefix(prefix): settings.pop(key) for key in list(settings) if key.startswith(prefix)}
        for switch, (name, size_key) in MASKS.items():
            parts = [keys.pop(f"{size_key}.{part}", None) for part in ("resolution", "center", "radius")]
            if switch in keys:
                is_on = convert(keys.pop(switch), bool, prefix + switch)
                _agree(optics, name, _ellipse(parts, prefix + size_key) if is_on else (), prefix + switch)
        for key, text in keys.items():
            if key not in PROPAGATION:
                raise InputError(f"unknown setting {prefix}{key}{did_you_mean(key, [*PROPAGATION, *MASKS])}")
            name, kind = PROPAGATION[key]
            value = convert(text, kind, prefix + key)
            if direction == "backward" and name == "distance":
                value = -value
            _agree(optics, name, value, prefix + key)
    return optics


def _agree(optics: dict[str, Any], name: str, value: Any, key: str) -> None:
    if optics.setdefault(name, value) != value:
        raise InputError(
            f"{key} disagrees with propagation_config.forward, where {name} is {optics[name]}. One display serves both"
            " directions: make them the same, with the backward distance negative."
        )


def _ellipse(parts: list[Any], key: str) -> tuple[float, ...]:
    """From bins of the centred spectrum to units of the Nyquist frequency: two radii, then the centre."""
    if None in parts:
        raise InputError(f"{key} needs resolution, center and radius")
    size, centre, radius = (convert(part, tuple[float, ...], key) for part in parts)
    if not (size and centre and radius) or min(size[:2]) < 1:
        raise InputError(f"{key} needs resolution, center and radius, each as [rows, columns]")
    rows, columns = _pair(size)
    centre_y, centre_x = _pair(centre)
    radius_y, radius_x = _pair(radius)
    return (
        2 * radius_y / rows,
        2 * radius_x / columns,
        2 * (centre_y - rows // 2) / rows,
        2 * (centre_x - columns // 2) / columns,
    )


def _pair(values: tuple[float, ...]) -> tuple[float, ...]:
    """One number stands for both axes."""
    return values[:2] if len(values) > 1 else (values[0], values[0])
