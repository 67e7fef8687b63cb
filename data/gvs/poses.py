"""Pose files: a camera a line, in the frame of the map's camera (metres; x right, y down, z forward).

x y z                      it only moves
x y z yaw pitch roll       degrees: to the right, up, and clockwise
12 or 16 numbers           its camera-to-map matrix, row by row, as in KITTI's odometry
"""

import re
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from common.config_file import read_text
from common.errors import InputError
from data.array_files import reading
from data.text_lines import COMMENT, unquoted
from models.gvs.paths import DEFAULTS, named_path, poses_at

MOST_FRAMES = 2000
COLUMNS = ["x", "y", "z", "yaw", "pitch", "roll"]


def load_path(path: str, amplitude: float | None, frames: int | None) -> Tensor:
    """The poses [R | t] (N, 3, 4) of a named path or a pose file."""
    if path in DEFAULTS:
        return named_path(path, amplitude, frames)
    if not Path(path).is_file():
        raise InputError(f"--path {path} is neither a pose file nor one of {', '.join(DEFAULTS)}")
    if amplitude is not None or frames is not None:
        raise InputError("--amplitude and --frames shape a named --path; a pose file has its own")
    return read_poses(Path(path))


def _cells(line: str) -> list[str]:
    """Commas part the numbers only if nothing else does: they may be decimal commas."""
    line = re.sub(r"[\[\]]", "", unquoted(line)).strip(" \t,;\x1a")
    if ";" in line or (len(line.split()) >= 3 and not re.search(r",\s|\s,", line)):
        return [cell.strip() for cell in line.replace(",", ".").split(";" if ";" in line else None)]
    return [cell.strip() for cell in line.split(",")] if line else []


def read_poses(path: Path) -> Tensor:
    """The poses [R | t] (N, 3, 4) in a pose file."""
    rows: list[list[float]] = []
    for number, line in enumerate(read_text(path, "pose file", 2**20).splitlines(), 1):
        with reading(path):
            cells = _cells(COMMENT.split(line)[0])
        try:
            values = list(map(float, cells))
        except ValueError:
            names = re.findall("[a-z]+", re.sub(r"\(.*?\)", "", line.lower()))
            if rows or sum(bool(re.fullmatch(r"[-+.\d]+", cell)) for cell in cells) > len(cells) / 2:
                raise InputError(f"{path}, line {number} is not all numbers: {line[:60]!r}") from None
            if {"x", "y", "z"} <= set(names) and names not in (COLUMNS, COLUMNS[:3]):
                raise InputError(
                    f"{path}, line {number}: the columns must be {', '.join(COLUMNS)}, or the first three"
                ) from None
            continue  # a title
        if not values:
            continue
        lengths = [len(rows[0])] if rows else [3, 6, 12, 16]
        if len(values) not in lengths or not np.all(np.abs(values) < 1e6):
            raise InputError(
                f"{path}, line {number}: all lines need the same 3 (x y z), 6 (then yaw pitch roll),"
                " 12 or 16 (a matrix) finite numbers"
            )
        rows.append(values)
    if not 0 < len(rows) <= MOST_FRAMES:
        raise InputError(f"{path} has {len(rows):,} poses, and a path needs 1 to {MOST_FRAMES:,}")
    return _poses_of(np.array(rows), path)


def _poses_of(table: np.ndarray, path: Path) -> Tensor:
    if table.shape[1] >= 12:
        matrices = table[:, :12].reshape(-1, 3, 4)
        positions = matrices[:, :, 3]
        axes = matrices[:, :, :3]
        rigid = np.allclose(axes @ axes.transpose(0, 2, 1), np.eye(3), atol=0.02) and (np.linalg.det(axes) > 0).all()
        if not rigid or (table[:, 12:] != [0, 0, 0, 1][: table.shape[1] - 12]).any():
            raise InputError(f"{path} holds a matrix that is not a rotation beside a position, row by row")
    else:
        positions = table[:, :3]
        angles = table[:, 3:] if table.shape[1] == 6 else np.zeros_like(positions)
        axes = Rotation.from_euler("YXZ", angles, degrees=True).as_matrix()
    return poses_at(torch.tensor(positions).float(), torch.tensor(axes).float())
