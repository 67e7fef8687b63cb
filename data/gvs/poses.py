"""Pose files: where the camera goes, in the frame of the map's camera (metres; x right, y down, z forward).

A header's names decide the columns. Without one, their number does:

x y z                        it only moves
x y z yaw pitch roll         degrees: to the right, up, and clockwise
time x y z qx qy qz qw       as in TUM's trajectories
12 or 16 numbers             its camera-to-map matrix, row by row, as in KITTI's odometry
4 numbers                    a row of that matrix, so a camera takes three or four lines
"""

from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from common.errors import InputError
from common.runtime.config_file import read_text
from data.array_files import reading
from data.tables import Table, read_table, without_notes
from models.gvs.paths import DEFAULTS, named_path, poses_at

MOST_FRAMES = 2000
PHOTO_SHIFT = 0.03  # of its width, by which a photo's nearest things move sideways
PHOTO_ADVANCE = 0.25  # of the way to them, on the forward path
COLUMNS = ["x", "y", "z", "yaw", "pitch", "roll"]
POSITION = [f"(t|p|pos|position)?_?{axis}(_m)?" for axis in "xyz"]
ANGLES = [f"{angle}(_deg|_rad)?" for angle in COLUMNS[3:]]
QUATERNION = [f"(q|quat|orientation)_?{part}" for part in "xyzw"]
LAST_ROW = [0, 0, 0, 1]  # of a 4 x 4 matrix


def load_path(path: str, amplitude: float | None, frames: int | None, columns: str | None = None) -> Tensor:
    """The poses [R | t] (N, 3, 4) of a named path or a pose file."""
    if path in DEFAULTS:
        return named_path(path, amplitude, frames)
    if not Path(path).is_file():
        raise InputError(f"--path {path} is neither a pose file nor one of {', '.join(DEFAULTS)}")
    if amplitude is not None or frames is not None:
        raise InputError("--amplitude and --frames shape a named --path; a pose file has its own")
    return read_poses(Path(path), columns)


def path_through_photo(
    path: str, amplitude: float | None, frames: int | None, camera: tuple[float, ...], nearest: float | None
) -> Tensor:
    """A named path that suits a photo. Without an `amplitude`, the `nearest` things in metres set it, if given."""
    fx, fy, _, _ = camera
    if amplitude is None and nearest is not None:
        amplitude = nearest * (PHOTO_ADVANCE if path == "forward" else PHOTO_SHIFT / fx)
    # This far ahead, the circle's zoom makes up for its shift at every depth, so no frame looks past the border.
    return named_path(path, amplitude, frames, lead=2 * max(fx, fy))


def checked_poses(given: Tensor | np.ndarray) -> Tensor:
    """Poses [R | t] from a notebook, as float32 (N, 3, 4) on the CPU."""
    poses = torch.as_tensor(given).detach().to("cpu", torch.float32, copy=True)
    if poses.shape[1:] != (3, 4) or not 0 < len(poses) <= MOST_FRAMES:
        raise InputError(f"a path is 1 to {MOST_FRAMES:,} poses (N, 3, 4), not {tuple(poses.shape)}")
    if not (poses.isfinite().all() and _are_rotations(poses[:, :, :3].numpy())):
        raise InputError("each pose of a path must be a rotation beside a translation, [R | t], in finite numbers")
    return poses


def _are_rotations(axes: np.ndarray) -> bool:
    is_orthonormal = np.allclose(axes @ axes.transpose(0, 2, 1), np.eye(3), atol=0.02)
    return is_orthonormal and bool((np.linalg.det(axes) > 0).all())


def read_poses(path: Path, columns: str | None = None) -> Tensor:
    """The poses [R | t] (N, 3, 4) in a pose file. `columns` is the flag --columns."""
    lines = without_notes(read_text(path, "pose file", 2**20))
    with reading(path):
        table = read_table(lines, 3, [POSITION])
        indices = table.named(columns) if columns else _pose_columns(table)
        rows = []
        for number, cells in table.rows:
            try:
                rows.append([table.number(cells[index]) for index in indices])
            except (ValueError, IndexError):
                raise ValueError(f"line {number} is not all numbers, like the others") from None
            if not np.all(np.abs(rows[-1]) < 1e6) or (not table.header and any(cells[len(table.first_row) :])):
                raise ValueError(f"line {number}: all lines need equally many finite numbers")
        values = np.array(rows)
        if len(indices) == 6 and table.header and "rad" in table.header[indices[3]].lower():
            values[:, 3:] = np.degrees(values[:, 3:])
        positions, axes = _positions_and_axes(values)
    if len(positions) > MOST_FRAMES:
        raise InputError(f"{path} has {len(positions):,} poses, and a path needs 1 to {MOST_FRAMES:,}")
    return poses_at(torch.tensor(positions).float(), torch.tensor(axes).float())


def _pose_columns(table: Table) -> list[int]:
    """Those of the position, followed by those of the angles or the quaternion; or those of a matrix."""
    count = sum(map(bool, table.first_row))
    position = table.find(POSITION)
    rotation = table.find(ANGLES) or table.find(QUATERNION)
    if count in (12, 16) and not rotation:
        return list(range(count))
    # Further columns may be angles: only some of ours, or three about unknown axes.
    may_turn = count >= 6 or any(table.find([angle]) for angle in ANGLES)
    if position and (rotation or not may_turn):
        return position + (rotation or [])
    if count == 3 or (count in (4, 6) and not table.header):
        return list(range(count))
    if count == 8 and not table.header:
        return list(range(1, 8))
    raise ValueError(
        f"{table.describe_columns()}. Say with --columns which are x,y,z; or x,y,z,yaw,pitch,roll in degrees about y, x"
        " and z; or x,y,z,qx,qy,qz,qw"
    )


def _positions_and_axes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(N, 3) and (N, 3, 3)."""
    count = values.shape[1]
    if count == 3:
        return values, np.tile(np.eye(3), (len(values), 1, 1))
    if count == 6:
        return values[:, :3], Rotation.from_euler("YXZ", values[:, 3:], degrees=True).as_matrix()
    if count == 7:
        if not np.allclose(np.linalg.norm(values[:, 3:], axis=1), 1, atol=0.02):
            raise ValueError("its quaternions do not have length 1")
        return values[:, :3], Rotation.from_quat(values[:, 3:]).as_matrix()
    if count not in (4, 12, 16):
        raise ValueError(f"--columns must name 3, 6 or 7 columns, not {count}")

    rows = values.reshape(-1, 4)
    if len(rows) % 4 == 0 and (rows[3::4] == LAST_ROW).all():
        rows = rows.reshape(-1, 4, 4)[:, :3].reshape(-1, 4)
    axes = rows[: len(rows) // 3 * 3, :3].reshape(-1, 3, 3)
    if len(rows) % 3 or not _are_rotations(axes):
        raise ValueError("its matrices are not rotations beside a position, row by row; see --columns")
    return rows[:, 3].reshape(-1, 3), axes
