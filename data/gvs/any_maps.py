"""Reading a label map to render, whichever street set or drawing program it comes from."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import ndimage

from common.errors import InputError
from common.filling import from_nearest
from data.gvs.classes import IGNORED, KNOWN, Classes, read_classes
from data.gvs.legends import LEGENDS, Legend, closest_class
from data.gvs.maps import has_twins, look_up, packed, plain_ids, read_raw, wrong_value

OWN = "the model's classes"
BLEND_REACH = 3  # pixels within which a blended one looks for its class

LEAST_ROAD = 0.02  # of a map's lowest third, for it to pass as a street
Key = TypeVar("Key")


class LabelMap(NamedTuple):
    """A map in a model's classes."""

    labels: np.ndarray  # uint8 (H, W)
    legend: Legend  # that it was read by
    found: dict[str, str]  # each class that the file holds, largest first, and what it is to the model

    def __str__(self) -> str:
        names = (name if name == taken_as else f"{name} (as {taken_as})" for name, taken_as in self.found.items())
        return f"read as {self.legend.title}: {', '.join(names)}"


def legend_named(source: str | Path | None, model: Classes, train_ids: bool = False) -> Legend | None:
    """What --classes and --train-ids say. None leaves it to each file."""
    if train_ids and (source == "cityscapes" or (source is None and model.names == KNOWN["carla"].names)):
        return LEGENDS["cityscapes-train-ids"]
    if source is None:
        return Legend.of(model.with_train_ids(), OWN) if train_ids else None
    if source not in LEGENDS and not Path(source).is_file():
        raise InputError(f"--classes {source} is neither a file nor one of {', '.join(LEGENDS)}")
    if source not in KNOWN and source in LEGENDS:
        return LEGENDS[str(source)]

    classes = read_classes(source)
    classes = classes.with_train_ids() if train_ids else classes
    if len(classes) == len(model) and any(closest_class(name, model.names) is None for name in classes.names):
        return Legend.of(replace(classes, names=model.names), str(source))  # other names for the same rows
    return LEGENDS.get(str(source)) or Legend.of(classes, str(source))


def read_any_map(path: Path, model: Classes, legend: Legend | None = None) -> LabelMap:
    """A file by its colours if it has known ones, and else by its ids. Without a `legend`, the file must show which."""
    if path.suffix.lower() in (".jpg", ".jpeg"):
        raise InputError(f"{path} is a JPEG, and a label map must be lossless. If it is a photo, give its --depth")
    values, palette = read_raw(path)
    ids = plain_ids(values)
    colours = values if palette is None else palette[values].astype(np.uint8)
    if colours.ndim == 3 and (palette is None or not has_twins(values, palette)):
        by_colour = legend or _legend_of_colours(colours, model)
        try:
            rows = _rows_by_colour(colours, by_colour, path, may_blend=(ids is None or palette is not None))
            return _translated(rows, list(by_colour.by_colour.values()), by_colour, model, path)
        except InputError:
            if ids is None:
                raise

    assert ids is not None
    if legend is None or legend.title == "cityscapes":
        legend = _legend_of_ids(ids, path, model, legend, in_red=(values.ndim == 3 and not values[..., 1].any()))
    return map_of_ids(ids, legend, model, path)


def map_of_ids(ids: np.ndarray, legend: Legend, model: Classes, name: Path | str) -> LabelMap:
    """Whole numbers (H, W), as the `legend` means them."""
    used, rows = np.unique(ids, return_inverse=True)
    unknown = [own for own in used.tolist() if own not in legend.by_id]
    if unknown:
        raise wrong_value(name, "id", ids, np.isin(ids, unknown), f"{legend.title} has no such id. See --classes")
    return _translated(rows.reshape(ids.shape), [legend.by_id[own] for own in used.tolist()], legend, model, name)


def _translated(rows: np.ndarray, names: list[str], legend: Legend, model: Classes, origin: Path | str) -> LabelMap:
    """`rows` (H, W) are indices into `names`."""
    areas = np.bincount(rows.ravel(), minlength=len(names))
    table = np.zeros(len(names), np.uint8)
    found = {}
    for row in np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)]:
        label = closest_class(names[row], model.names)
        if label is None:
            known = ", ".join(model.names)
            raise InputError(f"{origin} has the class {names[row]} of {legend.title}, and the model only {known}")
        table[row] = label
        found[names[row]] = "its neighbours" if label == IGNORED else model.names[label]

    labels = table[rows]
    if (labels == IGNORED).all():
        raise InputError(f"{origin} has no pixel with a class, when it is read as {legend.title}: see --classes")
    return LabelMap(from_nearest(labels, labels != IGNORED), legend, found)


# ----------------------------------------------------------------------------------------------------------------------
# By colour


def _legend_of_colours(colours: np.ndarray, model: Classes) -> Legend:
    """The one that has most of the picture's colours. Other sets than the model's must show their road."""
    codes = packed(colours)
    used, areas = np.unique(codes, return_counts=True)

    def area_of(listed: list[tuple[int, ...]]) -> int:
        return int(areas[np.isin(used, packed(np.array(listed)))].sum())

    own = Legend.of(model, OWN)
    others = [legend for legend in LEGENDS.values() if area_of(_keys_of("road", legend.by_colour))]
    best = max([own, *others], key=lambda legend: area_of(list(legend.by_colour)))
    gain = area_of(list(best.by_colour)) - area_of(list(own.by_colour))
    return best if gain > areas.sum() / 1000 else own  # a blended pixel may have any colour by chance


def _rows_by_colour(colours: np.ndarray, legend: Legend, path: Path, may_blend: bool) -> np.ndarray:
    """(H, W): each pixel's place among the legend's colours."""
    listed = np.array(list(legend.by_colour))
    rows, is_known = look_up(colours, listed)
    if is_known.all():
        return rows

    codes = packed(colours)
    could_be_a_map = is_known.mean() >= 0.3
    if not could_be_a_map and len(np.unique(codes)) > 256:
        raise InputError(f"{path} looks like a photo: give its --depth, or render its label map with --photo")
    wrong = ~is_known
    if may_blend and could_be_a_map:
        # A blend changes from pixel to pixel. A patch of one colour is a class that we do not know.
        wrong &= ndimage.minimum_filter(codes, 3) == ndimage.maximum_filter(codes, 3)
    if wrong.any():
        raise wrong_value(path, "colour", colours, wrong, f"none of {legend.title} has it. See --classes")
    return _snapped(rows, is_known, colours, listed)


def _snapped(rows: np.ndarray, is_known: np.ndarray, colours: np.ndarray, listed: np.ndarray) -> np.ndarray:
    """Each blended pixel takes the closest in colour of the classes round it."""
    snapped = from_nearest(rows, is_known)
    blends = colours[~is_known].astype(int)
    chosen = snapped[~is_known]
    least = np.full(len(blends), np.inf)
    for row in np.unique(rows[is_known]):
        is_near = ndimage.maximum_filter(is_known & (rows == row), 2 * BLEND_REACH + 1)[~is_known]
        distance = np.where(is_near, np.square(blends - listed[row]).sum(1), np.inf)
        chosen[distance < least] = row
        least = np.minimum(least, distance)
    snapped[~is_known] = chosen
    return snapped


# ----------------------------------------------------------------------------------------------------------------------
# By id


def _legend_of_ids(ids: np.ndarray, path: Path, model: Classes, given: Legend | None, in_red: bool) -> Legend:
    """Small numbers are valid in every set. So a set is taken only if something else points to it."""
    if "TrainIds" in path.name:
        is_own = given is None and model.names not in (KNOWN["carla"].names, KNOWN["camvid"].names)
        return Legend.of(model.with_train_ids(), OWN) if is_own else LEGENDS["cityscapes-train-ids"]
    is_street_model = any(model.names == classes.names for classes in KNOWN.values())
    if given is None and not is_street_model:
        return Legend.of(model, OWN)
    if path.stem.endswith(("gtFine_labelIds", "gtCoarse_labelIds")):
        return LEGENDS["cityscapes"]

    expected = given or Legend.of(model, OWN)
    used = set(np.unique(ids).tolist())
    family = "cityscapes" if given else "carla" if in_red else ""  # only CARLA keeps its ids in the red channel
    possible = [legend for title, legend in LEGENDS.items() if title.startswith(family) and used <= legend.by_id.keys()]
    if not possible:
        return expected  # whose message names the id

    def road_ahead(legend: Legend) -> float:
        """How much more of the lowest third would be road than of the highest."""
        is_road = np.isin(ids, _keys_of("road", legend.by_id))
        third = max(len(ids) // 3, 1)
        return float(is_road[-third:].mean() - is_road[:third].mean())

    least = max(LEAST_ROAD, 3 / ids.size**0.5)  # in a tiny map, more than chance would give
    likeliest = max(possible, key=road_ahead)
    if used <= expected.by_id.keys() and road_ahead(likeliest) <= max(road_ahead(expected), least):
        return expected
    if not given and road_ahead(likeliest) > least and (in_red or len(possible) == 1):
        return likeliest
    raise InputError(
        f"the ids of {path} could be those of {', '.join(legend.title for legend in possible)}: say which with"
        f" --classes. By where the road would be, it is --classes {likeliest.title}"
    )


def _keys_of(name: str, names: Mapping[Key, str]) -> list[Key]:
    return [key for key, own in names.items() if own == name]
