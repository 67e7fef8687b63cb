"""Label and depth maps on disk. Their values are numbers, not colours, so nothing here converts or blends them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from common.errors import InputError
from common.runtime.files import Opener, atomic_write
from data.gvs.classes import IGNORED, KNOWN, Classes
from data.images import opened

MAX_PIXELS = 2**25
SUFFIXES = {".png", ".tif", ".tiff", ".bmp", ".gif", ".pgm", ".ppm"}
CARLA_METRES = 1000 / (2**24 - 1)  # of one step of a depth file


def read_raw(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Its values without alpha, (H, W) or (H, W, 3), and its palette (256, 3) if they are indices."""
    wanted = "a PNG, TIFF, BMP, GIF or PNM file. A map must be lossless."
    with opened(path, ("PNG", "TIFF", "BMP", "GIF", "PPM"), MAX_PIXELS, wanted) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA") and not image.mode.startswith("I"):
            raise ValueError(f"its pixels are {image.mode}, not whole numbers")
        values = np.array(image)
        listed = image.getpalette() if image.mode == "P" else None
    values = values.astype(np.uint8) if values.dtype == bool else values
    if values.ndim == 3:
        values = values[..., 0] if values.shape[2] == 2 else values[..., :3]
    if listed is None:
        return values, None
    padded = (listed + [0] * 768)[:768]
    return values, np.array(padded).reshape(256, 3)


def packed(colours: np.ndarray) -> np.ndarray:
    """Each colour (..., 3) as one number."""
    colours = colours.astype(np.int32)
    return colours[..., 0] | colours[..., 1] << 8 | colours[..., 2] << 16


def plain_ids(values: np.ndarray) -> np.ndarray | None:
    """The numbers in a grey, palette or red-channel picture. None for one in colours."""
    if values.ndim == 2:
        return values
    red, green, blue = values.transpose(2, 0, 1)
    if not (green.any() or blue.any()):
        return red
    is_grey = ((red == green) & (red == blue)).all()
    return red if is_grey else None


def look_up(colours: np.ndarray, listed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each colour (..., 3): its row in `listed` (N, 3), and whether it is there at all."""
    codes = packed(colours)
    known = packed(listed)
    order = known.argsort()
    places = np.searchsorted(known, codes, sorter=order)
    rows = order[places.clip(max=len(known) - 1)]
    return rows, known[rows] == codes


def has_twins(values: np.ndarray, palette: np.ndarray) -> bool:
    """Whether two indices of a palette picture have one colour. Then it is the indices that count."""
    used = np.unique(values)
    return len(np.unique(palette[used], axis=0)) < len(used)


def read_labels(path: Path, classes: Classes) -> np.ndarray:
    """uint8 (H, W). A picture wholly in the classes' colours is read by colour, and any other as ids."""
    values, palette = read_raw(path)
    ids = plain_ids(values)
    label_of = classes.by_colour()
    listed = np.array(list(label_of))
    listed_labels = np.array(list(label_of.values()), np.uint8)

    if palette is not None:  # an editor may have renumbered it
        rows, is_known = look_up(palette, listed)
        if is_known[values].all() and not has_twins(values, palette):
            return listed_labels[rows][values]
    elif values.ndim == 3 and (ids is None or np.isin(packed(values[::8, ::8]), packed(listed)).all()):
        rows, is_known = look_up(values, listed)
        wrong = ~is_known
        if not wrong.any():
            return listed_labels[rows]
        if ids is None:
            raise wrong_value(
                path, "colour", values, wrong, "no class has it. Save maps without smoothing, and see --classes"
            )

    assert ids is not None
    table = np.full(2**16 + 1, -1, np.int16)
    table[IGNORED] = IGNORED
    for index, own in enumerate(classes.ids):
        table[index if "TrainIds" in path.name else list(own)] = index  # Cityscapes' train ids are our order
    labels = table[ids.astype(np.int32).clip(-1, 2**16)]
    if (labels < 0).any():
        raise wrong_value(
            path, "id", ids, labels < 0, f"none of the {len(classes)} classes has it. See --classes and --train-ids"
        )
    return labels.astype(np.uint8)


def refuse_train_ids(paths: Sequence[Path], classes: Classes) -> None:
    """Stop if most of these maps would be read as Cityscapes' label ids, and look like its train ids.

    Label ids go up to 33, and train ids to 18. Those are all valid label ids, of other classes.
    """
    if classes.ids != KNOWN["cityscapes"].ids:
        return
    suspects = [path for path in paths if "TrainIds" not in path.name and _looks_like_train_ids(path, classes)]
    if 2 * len(suspects) > len(paths):
        raise InputError(
            f"{suspects[0]} looks like Cityscapes' train ids: pass --train-ids. If it does hold label ids, save it in"
            " the classes' colours."
        )


def _looks_like_train_ids(path: Path, classes: Classes) -> bool:
    try:
        values, palette = read_raw(path)
    except InputError:
        return False  # it is named with the other bad files
    ids = plain_ids(values)
    if ids is None or not ids.any():
        return False
    if palette is not None and all(tuple(palette[index]) in classes.by_colour() for index in np.unique(ids)):
        return False  # it is read by colour
    labelled = ids[ids != IGNORED]
    return labelled.size > 0 and labelled.max() <= 19 and (labelled < 7).mean() > 0.1  # as label ids, those are void


def wrong_value(path: Path | str, kind: str, values: np.ndarray, wrong: np.ndarray, why: str) -> InputError:
    """The error that names the first pixel that is `wrong`."""
    row, column = np.argwhere(wrong)[0]
    return InputError(f"{path} has the {kind} {values[row, column].tolist()} at row {row}, column {column}: {why}.")


def read_inverse_depth(path: Path, encoding: str, focal_times_baseline: float) -> np.ndarray:
    """float32 (H, W) per metre; NaN where it is unknown. Cityscapes' disparity needs fx / W times the baseline."""
    values = read_raw(path)[0]
    if (values.ndim == 3) != (encoding == "carla") or (values.ndim == 2 and values.itemsize < 2):
        raise InputError(
            f"{path} is not a depth file of {encoding}: it must be {'RGB' if encoding == 'carla' else '16-bit grey'}"
        )
    values = (packed(values) if encoding == "carla" else values).astype(np.float64)
    values[values == 0] = np.nan
    if encoding == "cityscapes":
        return ((values - 1) / 256 / (values.shape[1] * focal_times_baseline)).astype(np.float32)
    return (1 / (values * (CARLA_METRES if encoding == "carla" else 0.01))).astype(np.float32)


def nearest(values: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Resized to the value under each pixel's centre."""
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(size, values.shape, strict=True))
    return values[rows][:, columns]


def write_map(path: Path, values: np.ndarray, classes: Classes | None = None, open_file: Opener = atomic_write) -> None:
    """uint8 or uint16, as they are. With `classes`, labels as a palette picture."""
    picture = Image.fromarray(values)
    if classes:
        picture.putpalette([part for colour in classes.colours for part in colour])
    with open_file(path, durable=False) as file:
        picture.save(file, "PNG", compress_level=3)
