"""Finding the scenes of CARLA, Cityscapes, Virtual KITTI 2, and plain folders of label maps and photos."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from common.errors import InputError, first_line
from common.runtime.config_file import read_text
from common.runtime.reading import settings
from data.array_files import reading
from data.gvs import maps
from data.gvs.classes import KNOWN, Classes, read_classes
from data.gvs.scenes import Scene, Shot
from data.images import list_images, upright_size
from data.inputs import list_files
from data.tables import read_table

CARLA_BASELINE = 0.54  # metres between neighbouring cameras
VKITTI_BASELINE = 0.532725
RIGS = {"HorizontalCameras": (1, 0, 0), "ForwardCameras": (0, 0, 1), "SideCameras": (-1, 0, 0)}  # to the next camera
CARLA_KINDS = ("rgb", "semantic_segmentation", "depth")
TEST_LIST = "carla_test_frames.txt"
INTRINSICS = "intrinsics.json"
TABLES = ("classes.txt", "classes.csv", "colors.txt", "label_colors.txt", "class_dict.csv", "labelmap.txt")
LABEL_WORD = (
    r"(segmentationclass(aug)?|annot(ation)?s?|labels?|masks?|seg(mentation)?s?|sem(antics?)?|label(train)?ids)"
    r"(?![a-z])"
)
PHOTO_WORD = r"(jpegimages|images?|imgs?|photos?|rgb|colou?r)(?![a-z])"
# As MMSegmentation, pix2pixHD and others spell them, each in the place of a word above.
SPELLINGS = {
    r"gt(fine|coarse)_(color|instanceids)": "inst",
    r"(?<![a-z])(anns?|gt|gtfine|gtcoarse|ground_?truths?)(?![a-z])": "labels",
    r"leftimg8bit": "images",
}


class Found(NamedTuple):
    """What a layout's reader finds in a folder."""

    train: list[Scene]
    test: list[Scene]
    classes: Classes | None
    incomplete: list[str]  # files that lack their partner
    val: Sequence[Scene] = ()  # if the data has such a split beside its test split


def detect(root: Path) -> str:
    """The name of the layout that the folders in `root` have."""
    if any(root.glob("t*/*/*/*Cameras_0*/rgb")):
        return "carla"
    if (root / "gtFine").exists():
        return "cityscapes"
    if any(root.glob("Scene*/*/frames")) or any(root.glob("*_rgb/Scene*/*/frames")):
        return "vkitti"
    return "folders"


def _names(folder: Path) -> set[str]:
    return {name for name in os.listdir(folder) if not name.startswith(".")} if folder.is_dir() else set()  # noqa: PTH208


def _size(path: str) -> tuple[int, int]:
    """Width and height."""
    return upright_size(Path(path))


def carla(root: Path) -> Found:
    """SPLIT/TOWN/WEATHER/GROUP_0N/KIND/FRAME.png: a 90 degree field and cameras 0.54 m apart, or as INTRINSICS says."""
    incomplete: list[str] = []
    listed_rigs = _read_intrinsics(root / INTRINSICS) if (root / INTRINSICS).exists() else {}
    cameras: list[tuple[float, ...]] = []

    def scenes(split: str) -> Iterator[Scene]:
        rigs: dict[tuple[str, str], list[Shot]] = defaultdict(list)
        for folder in sorted((root / split).glob("*/*/*Cameras_[0-9][0-9]")):
            group = folder.name.split("_")[0]
            index = int(folder.name[-2:])
            if group not in RIGS:
                raise InputError(f"{folder} is in none of the camera groups {', '.join(RIGS)}")
            photos, labels, depths = (_names(folder / kind) for kind in CARLA_KINDS)
            incomplete.extend(f"{folder}/*/{name}" for name in sorted(photos ^ labels) if name.endswith(".png"))
            rig = f"{folder.parent.relative_to(root).as_posix()}/{group}"
            for name in (name for name in photos & labels if name.endswith(".png")):
                photo, label, depth = (f"{folder}/{kind}/{name}" for kind in CARLA_KINDS)
                _, baseline = listed_rigs.get(f"{rig}/{name[:-4]}", (None, CARLA_BASELINE))
                x, y, z = (baseline * index * part for part in RIGS[group])
                rigs[rig, name[:-4]].append(Shot(photo, label, depth if name in depths else None, (x, y, z)))
        for (rig, frame), shots in sorted(rigs.items()):
            if not cameras:
                width, height = _size(shots[0].photo)
                cameras.append((0.5, 0.5 * width / height, 0.5, 0.5))
            camera, baseline = listed_rigs.get(f"{rig}/{frame}", (cameras[0], CARLA_BASELINE))
            yield Scene(f"{rig}/{frame}", tuple(shots), camera, baseline, rig.split("/")[2])

    train = list(scenes("train"))
    test = list(scenes("test"))
    if test and (root / TEST_LIST).exists():
        test = _listed(root, test)
    return Found(train, test, KNOWN["carla"], incomplete)


def _read_intrinsics(path: Path) -> dict[str, tuple[tuple[float, ...], float]]:
    """By a scene's name: its camera (fx / W, fy / H, cx / W, cy / H), and the metres between its cameras."""
    rigs: dict[str, tuple[tuple[float, ...], float]] = {}
    try:
        file = json.loads(read_text(path, "list of cameras", 2**28))
        if file["version"] != 1:
            raise ValueError(f"it has version {file['version']}, and this Quintet reads version 1")
        for name, rig in file["scenes"].items():
            fx, fy, cx, cy, baseline = map(float, (*rig["camera"], rig["baseline"]))
            if not all(0 < value < 1000 for value in (fx, fy, baseline)) or not abs(cx) + abs(cy) < 1000:
                raise ValueError(f"the camera or baseline of {name} is impossible")
            rigs[name] = (fx, fy, cx, cy), baseline
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a list of cameras ({first_line(error)}): see docs/gvs.md") from None
    return rigs


def _listed(root: Path, scenes: list[Scene]) -> list[Scene]:
    """The test list's pairs: lines of `source,target`, relative to test/."""
    by_photo = {"/".join(Path(shot.photo).parts[-5:]): (scene, shot) for scene in scenes for shot in scene.shots}
    lines = read_text(root / TEST_LIST, "test list", 2**26).splitlines()

    def is_photo(cell: str) -> bool:
        return re.fullmatch(r"[^,;\t]+\.png", cell.strip(), re.IGNORECASE) is not None and ".png " not in cell

    pairs = []
    with reading(root / TEST_LIST):
        table = read_table(lines, 2, [("source", "target")], is_photo)
        rows = list(table.rows)
    is_reversed = table.find(("source", "target")) == [1, 0]
    for number, cells in rows:
        photos = [cell.strip() for cell in (cells[::-1] if is_reversed else cells) if is_photo(cell)]
        names = ["/".join(re.split(r"[/\\]", photo)[-5:]) for photo in photos]
        ends = [by_photo[name] for name in names if name in by_photo]
        if len(names) != 2 or len(ends) != 2 or ends[0][0] is not ends[1][0]:
            raise InputError(f"{root / TEST_LIST}, line {number}: not two photos of one scene in {root / 'test'}")
        (scene, source), (_, target) = ends
        pairs.append(scene._replace(shots=(source, target)))
    return pairs


def cityscapes(root: Path) -> Found:
    """Its val split is the test set, since the labels of its test split are not public."""
    incomplete: list[str] = []
    size = cache(lambda: _size(str(next(root.glob("leftImg8bit/*/*/*.png")))))

    def scenes(split: str) -> Iterator[Scene]:
        for labels in sorted((root / "gtFine" / split).glob("*/[!.]*_gtFine_labelIds.png")):
            name = f"{split}/{labels.parent.name}/{labels.name.removesuffix('_gtFine_labelIds.png')}"
            left = root / "leftImg8bit" / f"{name}_leftImg8bit.png"
            right = root / "rightImg8bit" / f"{name}_rightImg8bit.png"
            disparity = root / "disparity" / f"{name}_disparity.png"
            calibration = root / "camera" / f"{name}_camera.json"
            needed = [left, right, disparity, calibration] if (root / "rightImg8bit").is_dir() else [left]
            missing = [path for path in needed if not path.exists()]
            if missing:
                incomplete.append(f"{labels} (no {missing[0]})")
            elif not right.exists():
                yield Scene(name, (Shot(str(left), str(labels)),))
            else:
                *camera, baseline = _calibration(calibration, size())
                shots = Shot(str(left), str(labels), str(disparity)), Shot(str(right), None, None, (baseline, 0, 0))
                yield Scene(name, shots, tuple(camera), baseline, encoding="cityscapes")

    return Found(list(scenes("train")), list(scenes("val")), KNOWN["cityscapes"], incomplete)


def _normalised(intrinsics: list[float], size: tuple[int, int]) -> tuple[float, ...]:
    """From fx, fy, cx and cy in pixels, whose centres are at whole numbers."""
    fx, fy, cx, cy = intrinsics
    if not (0 < fx < 1e6 and 0 < fy < 1e6 and abs(cx) + abs(cy) < 1e6):
        raise ValueError("its focal length or centre is impossible")
    return fx / size[0], fy / size[1], (cx + 0.5) / size[0], (cy + 0.5) / size[1]


def _calibration(path: Path, size: tuple[int, int]) -> tuple[float, ...]:
    try:
        file = json.loads(read_text(path, "camera file"))
        intrinsics = [float(file["intrinsic"][key]) for key in ("fx", "fy", "u0", "v0")]
        return *_normalised(intrinsics, size), float(file["extrinsic"]["baseline"])
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is not a camera file of Cityscapes ({first_line(error)})") from None


def vkitti(root: Path) -> Found:
    """In one tree, or as its archives unpack side by side. The last of several Scene folders is the test set."""

    def tree(kind: str) -> Path:
        return next(iter(sorted(root.glob(f"vkitti*_{kind}"))), root)

    photos, labels, depths, texts = map(tree, ("rgb", "classSegmentation", "depth", "textgt"))
    scenes = []
    incomplete = []
    classes = None
    for variant in sorted(path.parent.relative_to(photos) for path in photos.glob("Scene*/*/frames")):
        classes = classes or read_classes(texts / variant / "colors.txt")
        camera = None
        for name in sorted(_names(photos / variant / "frames/rgb/Camera_0")):
            frame = name.removeprefix("rgb_").removesuffix(".jpg")
            shots = []
            for index in (0, 1):
                photo = photos / variant / f"frames/rgb/Camera_{index}/{name}"
                label = labels / variant / f"frames/classSegmentation/Camera_{index}/classgt_{frame}.png"
                depth = depths / variant / f"frames/depth/Camera_{index}/depth_{frame}.png"
                if photo.exists() and label.exists():
                    position = (VKITTI_BASELINE * index, 0, 0)
                    shots.append(Shot(str(photo), str(label), str(depth) if depth.exists() else None, position))
            if len(shots) < 2:
                incomplete.append(str(photos / variant / "frames/rgb/Camera_0" / name))
                continue
            camera = camera or _vkitti_camera(texts / variant / "intrinsic.txt", _size(shots[0].photo))
            scenes.append(
                Scene(f"{variant.as_posix()}/{frame}", tuple(shots), camera, VKITTI_BASELINE, variant.name, "vkitti")
            )

    last_folder = scenes[-1].name.split("/")[0] + "/" if scenes else ""
    train = [scene for scene in scenes if not scene.name.startswith(last_folder)]
    if not train:  # there is only one
        return Found(scenes, [], classes, incomplete)
    return Found(train, scenes[len(train) :], classes, incomplete)


def _vkitti_camera(path: Path, size: tuple[int, int]) -> tuple[float, ...]:
    try:
        second_line = read_text(path, "camera file", 2**24).splitlines()[1]
        return _normalised([float(word) for word in second_line.split()[2:]], size)
    except (ValueError, IndexError):
        raise InputError(f"{path}: its second line must be frame, camera, fx, fy, cx and cy") from None


def labels_and_photos(root: Path) -> tuple[dict[str, Path], dict[str, Path]]:
    """Each under its path without words such as `labels` and `images`, so that partners share a key."""
    labels: dict[str, Path] = {}
    photos: dict[str, Path] = {}
    for path in list_images(root):
        name = path.relative_to(root).with_suffix("").as_posix().lower()
        for spelling, word in SPELLINGS.items() if settings.data_version > 1 else ():
            name = re.sub(spelling, word, name)
        name = re.sub(r"_l$", "", name) if re.search(f"{LABEL_WORD}.*/", name) else name  # CamVid's own
        is_label = bool(re.search(LABEL_WORD, name)) and path.suffix.lower() in maps.SUFFIXES
        if re.search(r"(?<![a-z])(depth|disparity|inst|segmentationobject)(?![a-z])", name):
            continue
        key = "/".join(re.findall(r"[^\W_]+", re.sub(f"{LABEL_WORD}|{PHOTO_WORD}", "", name)))
        other = (labels if is_label else photos).setdefault(key, path)
        if other != path:
            raise InputError(f"{other} and {path} would have the same partner: rename or remove one")
    return labels, photos


def folders(root: Path) -> Found:
    """Single views. Those under a folder or name with `test`, or else with `val`, are the test set."""
    labels, photos = labels_and_photos(root)
    scenes = [Scene(key, (Shot(str(photos[key]), str(labels[key])),)) for key in sorted(labels.keys() & photos.keys())]
    test = [scene for scene in scenes if re.search("(^|/)test(ing)?/", scene.name)]
    val = [scene for scene in scenes if re.search("(^|/)val(id|idation)?/", scene.name)]
    if not test:
        test, val = val, []
    if settings.data_version == 1:  # it trained on a validation split
        val = []
    voc_list = root / "ImageSets/Segmentation/val.txt"
    if not test and voc_list.is_file():
        listed = {name.strip() for name in read_text(voc_list, "list of images", 2**26).splitlines()}
        test = [scene for scene in scenes if Path(scene.shots[0].photo).stem in listed]
    table = next((root / name for name in TABLES if (root / name).is_file()), None)
    incomplete = [str((labels | photos)[key]) for key in sorted(labels.keys() ^ photos.keys())[:10_000]]
    held_out = {scene.name for scene in test + val}
    train = [scene for scene in scenes if scene.name not in held_out]
    return Found(train, test, read_classes(table) if table else None, incomplete, val)


LAYOUTS = {"carla": carla, "cityscapes": cityscapes, "vkitti": vkitti, "folders": folders}


def list_maps(folder: Path) -> list[Path]:
    """The label maps in a folder. If some names say that they are labels, only those."""
    files = [path for path in list_files(folder) if path.suffix.lower() in maps.SUFFIXES]
    return [path for path in files if re.search(LABEL_WORD, str(path.relative_to(folder)).lower())] or files


def own_photo(path: Path) -> Path | None:
    """The photo that belongs to a label map, if it is where CARLA and the original's samples keep it."""
    if path.name.endswith("semantics.png"):
        photo = path.with_name(path.name.removesuffix("semantics.png") + "color.png")
    elif path.absolute().parent.name == "semantic_segmentation":
        photo = path.absolute().parent.with_name("rgb") / path.name
    else:
        return None
    return photo if photo.is_file() else None
