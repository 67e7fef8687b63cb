"""The flags, config files and data files of github.com/VML-lambda/FlexMU, in our terms. Its units are ours."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.config import convert
from common.config_file import read_config_file, read_text
from common.errors import InputError, did_you_mean
from data.images import list_images
from models.holo.optics import WAVELENGTHS

# fmt: off
# Spellings that only need another name. None: accepted, and ignored with a warning.
KEYS: dict[str, str | None] = {
    "training.epochs": "epochs", "training.lr0": "lr", "training.nbs": "nominal_batch",
    "data.channel": "channel", "data.flipud": "flip_ud", "data.fliplr": "flip_lr", "data.homography_res": "picture",
    "target.roi_res": "roi", "target.recon_scale": "scale", "target.target_res": None,
    "model.name": "model", "model.stage": None,
    "model.activation_init.name": "act_init", "model.activation_init.alpha": "act_init_alpha",
    "model.activation_init.beta": "act_init_beta", "model.activation_last.name": "act_last",
    "model.activation_last.alpha": "act_last_alpha", "model.activation_last.beta": "act_last_beta",
}
PROPAGATION = {  # under propagation_config.forward and .backward: our name, and its type
    "wavelength": ("wavelength", float), "prop_dist": ("distance", float), "field_res": ("slm", tuple[int, ...]),
    "feature_size": ("pitch", tuple[float, ...]), "isBandLimit": ("band_limit", bool), "isQE": ("padding", bool),
    "isMaskSmoothing": ("smooth_mask", bool),
}
MASKS = {"isAperture": ("aperture", "aperture_size"), "isDCMasking": ("dc_stop", "dc_size")}
# fmt: on


def translate(layer: Mapping[str, Any], settled: Mapping[str, Any]) -> dict[str, Any]:
    """Rewrite those settings of one source that need more than another name. `settled` holds the earlier sources'."""
    ours = dict(layer)
    if "project" in ours or "name" in ours:
        ours.setdefault("run_dir", str(Path(ours.pop("project", "runs")) / ours.pop("name", "exp")))
    if "data" in ours:
        ours.setdefault("data_dir", ours.pop("data"))
    for key in ours.keys() & {"pretrained_weight", "model.pretrained_weight"}:
        weights = ours.pop(key)
        ours.setdefault("checkpoint", None if str(weights).lower() in ("false", "no", "0", "") else weights)
    if switches := ours.keys() & {"save_all_poh", "save_all_recon"}:
        ours["save_all"] = any([convert(ours.pop(key), bool, key) for key in switches])  # noqa: C419 (pops them all)
    if "data.homography_res" in ours and "fit" not in settled:
        ours.setdefault("fit", "crop")  # it never resizes

    optics = _propagation(ours)
    if "data.image_res" in ours:
        _agree(optics, "slm", convert(ours.pop("data.image_res"), tuple[int, ...], "data.image_res"), "data.image_res")
    if "wavelength" in optics or any(f"wavelength.{colour}" in ours for colour in "rgb"):
        # One table by colour, so that a later change of channel changes the wavelength with it.
        earlier = settled.get("wavelength") or tuple(WAVELENGTHS.values())
        table = {c: ours.pop(f"wavelength.{c}", nm) for c, nm in zip("rgb", earlier * 3, strict=False)}
        channel = str(ours.get("data.channel") or settled.get("channel") or "g").lower()
        if "wavelength" in optics and channel in table:
            table[channel] = optics["wavelength"]
        optics["wavelength"] = list(table.values())
    if doubled := optics.keys() & ours.keys():
        raise InputError(f"{min(doubled)} is also set by one of FlexMU's keys; keep one")
    return ours | optics


def _propagation(layer: dict[str, Any]) -> dict[str, Any]:
    """Take both directions' keys out of `layer`. They describe one display, so they must agree."""
    optics: dict[str, Any] = {}
    for direction in ("forward", "backward"):
        prefix = f"propagation_config.{direction}."
        keys = {key.removeprefix(prefix): layer.pop(key) for key in list(layer) if key.startswith(prefix)}
        for switch, (name, size) in MASKS.items():
            parts = [keys.pop(f"{size}.{part}", None) for part in ("resolution", "center", "radius")]
            if switch in keys:
                on = convert(keys.pop(switch), bool, prefix + switch)
                _agree(optics, name, _ellipse(parts, prefix + size) if on else (), prefix + switch)
        for key, text in keys.items():
            if key not in PROPAGATION:
                raise InputError(f"unknown setting {prefix}{key}{did_you_mean(key, [*PROPAGATION, *MASKS])}")
            name, kind = PROPAGATION[key]
            value = convert(text, kind, prefix + key)
            _agree(optics, name, -value if (direction, name) == ("backward", "distance") else value, prefix + key)
    return optics


def _agree(optics: dict[str, Any], name: str, value: Any, key: str) -> None:
    if optics.setdefault(name, value) != value:
        raise InputError(
            f"{key} disagrees with propagation_config.forward, where {name} is {optics[name]}. One display serves both"
            " directions: make them the same, with the backward distance negative."
        )


def _ellipse(parts: list[Any], key: str) -> tuple[float, ...]:
    """From bins of the centred spectrum to units of the Nyquist frequency."""
    if None in parts:
        raise InputError(f"{key} needs resolution, center and radius")
    size, centre, radius = ((convert(part, tuple[float, ...], key) * 2)[:2] for part in parts)
    if len(size + centre + radius) != 6 or min(size) < 1:
        raise InputError(f"{key} needs resolution, center and radius, each as [rows, columns]")
    offsets = [at - side // 2 for at, side in zip(centre, size, strict=True)]
    return tuple(2 * bins / side for bins, side in zip((*radius, *offsets), size * 2, strict=True))


def located(name: str) -> str:
    """A bare YAML file name is looked for under data/ and config/. It stays as it is unless exactly one file has it."""
    if Path(name).name != name or not name.endswith((".yaml", ".yml")) or Path(name).exists():
        return name
    found = [path for folder in ("data", "config") for path in Path(folder).rglob("*.y*ml") if path.name == name]
    return str(found[0]) if len(found) == 1 else name


def read_data_file(path: Path) -> dict[str, list[Path]]:
    """`train` and `val` are each a folder, a text file of paths, or a list of those, below the root `path`."""
    settings = read_config_file(path)
    if not settings.get("train"):
        raise InputError(f"{path} is not a data file: it needs 'train:', and may have 'path:' and 'val:'")
    for key in settings.keys() - {"path", "train", "val", "test"}:
        if hint := did_you_mean(key, ["path", "train", "val"]):
            raise InputError(f"unknown key {key} in {path}{hint}")
    root = convert(settings.get("path") or ".", Path, f"path in {path}")
    splits = {}
    for split in ("train", "val"):
        if entries := settings.get(split):
            names = entries if isinstance(entries, list) else [entries]
            splits[split] = [file for name in names for file in _listed(root / name, path)]
    return splits


def _listed(entry: Path, data_file: Path) -> list[Path]:
    """A relative path starts in the current folder, which there is the repository; else beside the data file."""
    source = next((path for path in (entry, data_file.parent / entry) if path.exists()), None)
    if source is None:
        raise InputError(f"{data_file} names {entry}, which does not exist")
    if source.is_dir():
        files = [file for file in list_images(source) if file.parent == source]
    else:
        lines = filter(None, map(str.strip, read_text(source, "list of images", 2**26).splitlines()))
        files = sorted(source.parent / line if line.startswith("./") else Path(line) for line in lines)
    if not files:
        raise InputError(f"{data_file} names {source}, which holds no images (subfolders are not searched)")
    return files
