"""What the ids and colours of well-known street sets mean, and which of a model's classes is closest to each."""

import re
from dataclasses import dataclass, replace

from data.gvs.classes import IGNORED, KNOWN, VOC_OUTLINE, Classes

Colour = tuple[int, ...]
UNLABELLED = "unlabelled"


@dataclass(frozen=True)
class Legend:
    """The name of the class behind each id and each colour of a label file."""

    title: str  # as --classes takes it
    by_id: dict[int, str]
    by_colour: dict[Colour, str]
    fov: float | None = None  # degrees from left to right, if the set has one camera

    @classmethod
    def of(cls, classes: Classes, title: str) -> "Legend":
        """For files in these very classes."""
        names = dict(enumerate(classes.names)) | {IGNORED: UNLABELLED}
        by_id = {own: name for name, ids in zip(classes.names, classes.ids, strict=True) for own in ids}
        by_colour = {colour: names[label] for colour, label in classes.by_colour().items()}
        return cls(title, {IGNORED: UNLABELLED} | by_id, by_colour)

    def with_more(self, rows: str, fov: float) -> "Legend":
        """With further classes, as lines of `name, r g b, id`. The id may be left out."""
        by_id = dict(self.by_id)
        by_colour = dict(self.by_colour)
        for row in rows.strip().splitlines():
            name, colour, *ids = row.strip().split(", ")
            by_colour[tuple(map(int, colour.split()))] = name
            by_id |= {int(own): name for own in ids}
        return replace(self, by_id=by_id, by_colour=by_colour, fov=fov)


# Up to 0.9.13. Its releases coloured some classes differently, and added ids from 13 on.
_CARLA = """
    fence, 100 40 40
    other, 250 170 160
    other, 55 90 80
    vehicle, 0 0 142
    sky, 70 130 180, 13
    ground, 81 0 81, 14
    bridge, 150 100 100, 15
    rail track, 230 150 140, 16
    guard rail, 180 165 180, 17
    traffic light, 250 170 30, 18
    static, 110 190 160, 19
    dynamic, 170 120 50, 20
    water, 45 60 150, 21
    terrain, 145 170 100, 22
"""

# From 0.9.14 on, ids 1 to 19 are Cityscapes' train ids plus one.
_NEW_CARLA = """
    unlabelled, 0 0 0, 0
    static, 110 190 160, 20
    dynamic, 170 120 50, 21
    other, 55 90 80, 22
    water, 45 60 150, 23
    road line, 157 234 50, 24
    ground, 81 0 81, 25
    bridge, 150 100 100, 26
    rail track, 230 150 140, 27
    guard rail, 180 165 180, 28
    rock, 180 130 70, 29
"""

# Those that Cityscapes does not score, and that are void in training.
_CITYSCAPES = """
    dynamic, 111 74 0, 5
    ground, 81 0 81, 6
    parking, 250 170 160, 9
    rail track, 230 150 140, 10
    guard rail, 180 165 180, 14
    bridge, 150 100 100, 15
    tunnel, 150 120 90, 16
    pole, 153 153 153, 18
    caravan, 0 0 90, 29
    trailer, 0 0 110, 30
"""

# The ids are SegNet's twelve. The original's colour files have 32 classes.
_CAMVID = """
    animal, 64 128 64
    archway, 192 0 128
    bridge, 0 128 64
    dynamic, 64 0 192
    child, 192 128 64
    road line, 128 0 192
    road line, 192 0 64
    sign, 128 128 64
    motorcycle, 192 0 192
    dynamic, 128 64 64
    ground, 64 192 128
    ground, 128 128 192
    pavement, 0 0 192
    car, 64 128 192
    static, 0 0 64
    traffic light, 0 64 64
    train, 192 64 128
    truck, 192 128 192
    tunnel, 64 0 64
    vegetation, 192 192 0
    wall, 64 192 0
"""


def _new_carla() -> Legend:
    names = KNOWN["cityscapes"].names[:-1]
    colours = dict(zip(KNOWN["cityscapes"].colours, names, strict=False)) | {VOC_OUTLINE: UNLABELLED}
    return Legend("carla-0.9.14", dict(enumerate(names, start=1)), colours).with_more(_NEW_CARLA, fov=90)


def _cityscapes(title: str, classes: Classes) -> Legend:
    legend = Legend.of(classes, title)
    more = legend.with_more(_CITYSCAPES, fov=49)
    return more if title == "cityscapes" else replace(more, by_id=legend.by_id)


LEGENDS = {
    legend.title: legend
    for legend in (
        _cityscapes("cityscapes", KNOWN["cityscapes"]),
        _cityscapes("cityscapes-train-ids", KNOWN["cityscapes"].with_train_ids()),
        Legend.of(KNOWN["carla"], "carla").with_more(_CARLA, fov=90),
        _new_carla(),
        Legend.of(KNOWN["camvid"], "camvid").with_more(_CAMVID, fov=50),  # a guess: it publishes no field of view
    )
}

# A class that a model lacks becomes the first of its family that the model has.
FAMILIES = (
    ("sky", "none"),  # CARLA once left the sky without a class
    ("building", "wall", "bridge", "tunnel", "archway"),
    ("fence", "guard rail"),
    ("pole",),
    ("road", "road line", "parking", "rail track", "water"),
    ("sidewalk", "pavement", "ground"),
    ("vegetation", "tree", "terrain", "grass"),
    ("vehicle", "car", "truck", "bus", "train", "motorcycle", "bicycle", "caravan", "trailer", "van"),
    ("pedestrian", "person", "rider", "cyclist", "child"),
    ("traffic sign", "sign", "traffic light"),
    ("other", "static", "dynamic", "animal", "rock"),
    ("void", "unlabelled", "unlabeled"),
)
MAY_BE_LEFT_OUT = FAMILIES[-2] + FAMILIES[-1]


def closest_class(name: str, names: tuple[str, ...]) -> int | None:
    """Its place among a model's `names`; IGNORED for clutter and void, if the model has neither; or else None."""
    if name in names:
        return names.index(name)
    name = _plain(name)
    plain_names = [_plain(own) for own in names]
    family = next((family for family in FAMILIES if name in family), ())
    for relative in (name, *family):
        if relative in plain_names:
            return plain_names.index(relative)
    return IGNORED if name in MAY_BE_LEFT_OUT else None


def _plain(name: str) -> str:
    """TrafficSign, traffic_sign and Traffic sign are one name."""
    return " ".join(re.split(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", name.strip())).lower()
