"""The formats that scanners write: PCD, LAS, LAZ and E57, each through its field's library. Errors are ValueErrors."""

import io
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from common.errors import InputError, first_line, require
from data.meshes.scanner_place import is_camera_frame, is_scanned_from_origin

SUFFIXES = (".pcd", ".las", ".laz", ".e57")
MOST_HEADER_LINES = 200  # of a PCD
MOST_PCD_FIELDS = 10_000
MOST_POINT_BYTES = 2**31
PCD_KEYWORDS = ("VERSION", "FIELDS", "SIZE", "TYPE", "COUNT", "WIDTH", "HEIGHT", "VIEWPOINT", "POINTS", "DATA")
NO_VIEWPOINT = (0, 0, 0, 1, 0, 0, 0)  # what a PCD has if nobody set one
NOISE_CLASSES = (7, 18)  # of LAS
LAS_CLASSES = {
    **{"unclassified": 1, "ground": 2, "low-vegetation": 3, "medium-vegetation": 4, "high-vegetation": 5},
    **{"building": 6, "water": 9, "rail": 10, "road": 11, "bridge": 17},
}
WKT_RECORD = 2112
MOST_LATER_RECORDS = 100
PROJECTION_KEY = 3072  # GeoTIFF's ProjectedCSTypeGeoKey
GEOGRAPHIC_KEY = (1024, 2)  # GeoTIFF's GTModelTypeGeoKey, and its value for latitude and longitude
IN_DEGREES = "latitude and longitude are degrees, not lengths: project them to metres first, as PDAL or QGIS can"


class Points(NamedTuple):
    """What a file holds, before anything is dropped."""

    points: np.ndarray  # (N, 3) float64
    colours: np.ndarray | None = None  # (N, 3) uint8
    sensors: np.ndarray | None = None  # (S, 3): where the scanner stood, if the format says
    z_is_up: bool = False  # if the format says so
    withheld: int = 0  # points that the file marks as deleted or as noise, which are not among these
    normals: np.ndarray | None = None  # (N, 3), of any length
    seen_from: np.ndarray | None = None  # (N,): each point's index into the sensors, or -1; None if there is just one
    coordinate_system: str = ""  # as well-known text, or as EPSG:2992


def read_scanner_file(path: Path, most_points: int, classes: Sequence[int] = ()) -> Points:
    """By the suffix. A file that claims more than `most_points` is refused before they are read.

    Of a LAS file, only the `classes` are taken if any are given.
    """
    suffix = path.suffix.lower()
    if suffix == ".pcd":
        return _read_pcd(path, most_points)
    if suffix == ".e57":
        return _read_e57(path, most_points)
    return _read_las(path, most_points, classes)


def colour_bytes(values: np.ndarray) -> np.ndarray | None:
    """(N, 3) colours from 0 to 1, 255 or 65,535, as uint8. None if they are all black, or are no colours."""
    if not len(values) or not 0 <= values.min() <= values.max() < 2**16 or values.max() == 0:
        return None
    if values.max() > 255:
        return (values // 256).astype(np.uint8)
    return np.round(values * 255 if values.max() <= 1 else values).astype(np.uint8)


def _check_count(count: int, most_points: int) -> None:
    if not 0 <= count <= most_points:
        raise ValueError(f"it claims {count:,} points, and the limit is {most_points:,}: cut it into parts")


def _read_pcd(path: Path, most_points: int) -> Points:
    pypcd4 = require("pypcd4")
    with path.open("rb") as file:
        lines = _pcd_header(file)
        try:
            header = pypcd4.MetaData.parse_header(lines)
            if sum(header.count) > MOST_PCD_FIELDS:
                raise ValueError(f"a point has {sum(header.count):,} values")
            fields = header.build_dtype()
        except (ValueError, LookupError, AttributeError) as error:
            raise ValueError(f"its header is damaged ({' '.join(str(error).split())[:150]})") from None
        _check_count(header.points, most_points)
        if max(header.points * fields.itemsize, path.stat().st_size) > MOST_POINT_BYTES:
            raise ValueError(f"its points take over {MOST_POINT_BYTES // 2**30} GiB: cut it into parts")
        if not {"x", "y", "z"} <= set(header.fields):
            raise ValueError(f"its points have {', '.join(header.fields)}, but not x, y and z")
        if header.data == pypcd4.Encoding.ASCII:
            # Text has all its digits, whatever the header says: survey coordinates need them.
            widened = [(name, "f8" if name in ("x", "y", "z") else fields[name]) for name in fields.names]
            records = np.loadtxt(file, widened, ndmin=1)
        else:
            contents = "\n".join([*lines, ""]).encode() + file.read()
            try:
                records = pypcd4.PointCloud.from_fileobj(io.BytesIO(contents)).pc_data
            except TypeError:  # LZF gives None
                raise ValueError("its compressed points are damaged") from None
    if len(records) != header.points:
        raise ValueError(f"it has {len(records):,} points where its header counts {header.points:,}")

    points = np.stack([records[axis] for axis in "xyz"], axis=1).astype(np.float64)
    packed = next((records[name] for name in ("rgb", "rgba") if name in (records.dtype.names or ())), None)
    colours = None
    if packed is not None and packed.itemsize == 4:
        bits = np.ascontiguousarray(packed).view(np.uint32)  # 0xAARRGGBB, even where its type is float
        colours = colour_bytes(np.stack([bits >> 16 & 255, bits >> 8 & 255, bits & 255], axis=1))
    is_set = tuple(header.viewpoint) != NO_VIEWPOINT
    has_sensor = is_set or is_camera_frame(points, header.width) or is_scanned_from_origin(points)
    sensors = np.array([header.viewpoint[:3]], np.float64) if has_sensor else None
    names = [f"normal_{axis}" for axis in "xyz"]
    has_normals = set(names) <= set(records.dtype.names or ())
    normals = np.stack([records[name] for name in names], axis=1) if has_normals else None
    return Points(points, colours, sensors, normals=normals)


def _pcd_header(file: IO[bytes]) -> list[str]:
    """Its lines, with what the library insists on: it wants a COUNT, and earlier versions merely have no VIEWPOINT."""
    entries = {}
    for _ in range(MOST_HEADER_LINES):
        keyword, *words = file.readline(2**16).decode("utf-8-sig", "replace").split() or [""]
        entries[keyword] = words
        if keyword == "DATA":
            entries["VERSION"] = ["0.7"]
            entries.setdefault("COUNT", ["1"] * len(entries.get("FIELDS", ())))
            return [" ".join([keyword, *entries[keyword]]) for keyword in PCD_KEYWORDS if keyword in entries]
    raise ValueError("it has no PCD header")


def _read_las(path: Path, most_points: int, classes: Sequence[int]) -> Points:
    laspy = require("laspy", "laspy[lazrs]")
    _check_las_header(path)
    try:
        with laspy.open(path, read_evlrs=False) as reader:
            header = reader.header
            count = header.point_count
            _check_count(count, most_points)
            room = path.stat().st_size - header.offset_to_point_data
            if not header.are_points_compressed and count * header.point_format.size > room:
                raise ValueError(f"it is too short for the {count:,} points in its header; copy or download it again")
            system = _coordinate_system(header, path)
            if _is_geographic(system, header):
                raise ValueError(f"its coordinate system is geographic, and {IN_DEGREES}")

            channels = ("red", "green", "blue") if "red" in header.point_format.dimension_names else ()
            parts = [np.zeros((0, 3 + len(channels)))]
            withheld = 0
            by_class = np.zeros(256, np.int64)
            for chunk in reader.chunk_iterator(2**25 // header.point_format.size):
                rows = np.stack([np.asarray(chunk[name]) for name in ("x", "y", "z", *channels)], axis=1)
                kinds = np.asarray(chunk.classification)
                by_class += np.bincount(kinds, minlength=256)
                is_wanted = np.isin(kinds, classes) if classes else np.ones(len(kinds), bool)
                is_void = np.asarray(chunk.withheld, bool) | (np.isin(kinds, NOISE_CLASSES) & (not classes))
                withheld += int((is_wanted & is_void).sum())
                parts.append(rows[is_wanted & ~is_void])
    except laspy.LaspyException as error:
        raise ValueError(f"it is damaged, or not a LAS file ({first_line(error)})") from None
    rows = np.concatenate(parts)
    found = int(by_class.sum())
    if found != count:
        raise ValueError(f"it has {found:,} points where its header counts {count:,}; copy or download it again")
    if classes and not by_class[list(classes)].any():
        names = {number: name for name, number in LAS_CLASSES.items()}
        present = ", ".join(f"{names.get(int(kind), kind)} ({by_class[kind]:,})" for kind in np.flatnonzero(by_class))
        raise ValueError(f"none of its points is of these --classes; it has {present}")
    colours = colour_bytes(rows[:, 3:]) if channels else None
    return Points(rows[:, :3], colours, z_is_up=True, withheld=withheld, coordinate_system=system)


def las_classes(text: str | None) -> tuple[int, ...]:
    """The numbers of what --classes names, such as "ground,6"."""
    numbers = []
    for word in (text or "").lower().replace(",", " ").split():
        if word not in LAS_CLASSES and not (word.isdecimal() and int(word) < 256):
            raise InputError(f"--classes takes numbers up to 255, or any of {', '.join(LAS_CLASSES)}; not {word!r}")
        numbers.append(LAS_CLASSES[word] if word in LAS_CLASSES else int(word))
    return tuple(numbers)


def _check_las_header(path: Path) -> None:
    """laspy believes these two numbers, and would read for hours."""
    with path.open("rb") as file:
        header = file.read(104)
    if len(header) == 104 and header.startswith(b"LASF"):
        first_point, records = struct.unpack_from("<II", header, 96)
        if not 54 * records <= first_point <= path.stat().st_size:  # a record takes at least 54 bytes
            raise ValueError(f"it is damaged: its header claims {records:,} records in its first {first_point:,} bytes")


def _geo_keys(header: Any) -> dict[int, int]:
    return {key.id: key.value_offset for record in header.vlrs for key in getattr(record, "geo_keys", ())}


def _coordinate_system(header: Any, path: Path) -> str:
    """A LAS file gives it as well-known text, before or after its points, or else as GeoTIFF keys."""
    texts = [getattr(record, "string", "") for record in header.vlrs if record.record_id == WKT_RECORD]
    with path.open("rb") as file:  # laspy would read all of the later records, which may hold gigabytes of waveforms
        start = header.start_of_first_evlr
        for _ in range(min(header.number_of_evlrs, MOST_LATER_RECORDS)):
            if start + 60 > path.stat().st_size:
                break
            file.seek(start)
            owner, kind, length = struct.unpack("<2x16sHQ32x", file.read(60))
            if owner.startswith(b"LASF_Projection") and kind == WKT_RECORD:
                texts.append(file.read(min(length, 2**16)).decode(errors="replace"))
            start += 60 + length
    text = next((text.strip("\0 \r\n") for text in texts if "[" in text), "")
    code = _geo_keys(header).get(PROJECTION_KEY, 0)
    return text or (f"EPSG:{code}" if 1024 <= code < 32767 else "")  # other codes are private


def _is_geographic(system: str, header: Any) -> bool:
    is_projected = re.search(r"PROJ(CS|CRS|ECTEDCRS)\s*\[", system.upper())
    if re.search(r"GEOG(CS|CRS|RAPHICCRS)\s*\[", system.upper()) and not is_projected:
        return True
    return GEOGRAPHIC_KEY in _geo_keys(header).items()


def _read_e57(path: Path, most_points: int) -> Points:
    # pye57's own read_scan has no room for 16-bit colours, so this uses the layer below it.
    pye57 = require("pye57")
    path.open("rb").close()  # for the system's own message
    try:
        file = pye57.libe57.ImageFile(str(path), "r")
        try:
            headers = pye57.ScanHeader.from_data3d(file.root()["data3D"])
            _check_count(sum(header.point_count for header in headers), most_points)
            root = file.root()
            system = root["coordinateMetadata"].value().strip() if root.isDefined("coordinateMetadata") else ""
            scans = [_e57_scan(file, header) for header in headers if header.point_count]
        finally:
            file.close()
    except pye57.libe57.E57Exception as error:
        raise ValueError(f"it is damaged, or not an E57 file ({first_line(error)})") from None
    if not scans:
        raise ValueError("it has no scan with points")

    points, colours, sensors = map(np.concatenate, zip(*scans, strict=True))
    found = Points(points, colour_bytes(colours), z_is_up=True, coordinate_system=system)
    if not len(sensors):
        return found
    has_sensor = np.array([len(sensor) for _, _, sensor in scans])
    indices = np.where(has_sensor, has_sensor.cumsum() - 1, -1).astype(np.int32)
    return found._replace(sensors=sensors, seen_from=indices.repeat([len(points) for points, _, _ in scans]))


def _e57_scan(file: Any, header: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One scan's points in the file's frame, their colours from 0 to 1, and the scanner's place (1 or 0, 3)."""
    libe57 = require("pye57").libe57
    cartesian = ["cartesianX", "cartesianY", "cartesianZ"]
    spherical = ["sphericalRange", "sphericalAzimuth", "sphericalElevation"]
    channels = ["colorRed", "colorGreen", "colorBlue"]
    states = ["cartesianInvalidState", "sphericalInvalidState"]
    present = [name for name in cartesian + spherical + channels + states if name in header.point_fields]

    values = {name: np.empty(header.point_count) for name in present}
    buffers = libe57.VectorSourceDestBuffer()
    for name, column in values.items():
        buffers.append(libe57.SourceDestBuffer(file, name, column, len(column), True, True))  # converted, and scaled
    reader = header.points.reader(buffers)
    try:
        found = reader.read()
    finally:
        reader.close()
    if found != header.point_count:
        raise ValueError(f"a scan has {found:,} points where its header counts {header.point_count:,}")

    if values.keys() >= set(cartesian):
        points = np.stack([values[name] for name in cartesian], axis=1)
        state = values.get(states[0], 0)
    elif values.keys() >= set(spherical):
        radius, azimuth, elevation = (values[name] for name in spherical)
        level = radius * np.cos(elevation)
        points = np.stack([level * np.cos(azimuth), level * np.sin(azimuth), radius * np.sin(elevation)], axis=1)
        state = values.get(states[1], 0)
    else:
        raise ValueError("a scan has neither Cartesian nor spherical coordinates")
    points[np.asarray(state != 0)] = np.nan  # a ray with no return

    colours = np.zeros_like(points)
    if values.keys() >= set(channels):
        colours = np.stack([_e57_shares(header, name, values[name]) for name in channels], axis=1)

    rotation = Rotation.from_quat([_e57_number(header, f"pose/rotation/{part}", part == "w") for part in "xyzw"])
    translation = np.array([[_e57_number(header, f"pose/translation/{axis}", 0) for axis in "xyz"]])
    has_pose = translation.any() or rotation.magnitude() > 0  # exporters write the identity for none
    has_sensor = has_pose or "sphericalRange" in values or is_scanned_from_origin(points)
    return points @ rotation.as_matrix().T + translation, colours, translation if has_sensor else translation[:0]


def _e57_number(header: Any, name: str, default: float) -> float:
    if not header.node.isDefined(name):
        return default
    node = header.node[name]
    return float(node.scaledValue() if hasattr(node, "scaledValue") else node.value())


def _e57_shares(header: Any, channel: str, values: np.ndarray) -> np.ndarray:
    """A colour channel from 0 to 1: between the scan's limits if they hold, else between those of the field's type."""
    libe57 = require("pye57").libe57
    limits = [[_e57_number(header, f"colorLimits/{channel}{end}", 0) for end in ("Minimum", "Maximum")]]
    field = libe57.StructureNode(header.points.prototype())[channel]
    if isinstance(field, libe57.ScaledIntegerNode):
        limits.append([field.scaledMinimum(), field.scaledMaximum()])
    else:
        limits.append([field.minimum(), field.maximum()])
    for least, most in (*limits, (0, 1), (0, 255), (0, 65535)):  # the last three for a type with no bounds
        if 0 < most - least < 2**16 and least <= values.min() and values.max() <= most:
            return (values - least) / (most - least)
    return np.zeros_like(values)
