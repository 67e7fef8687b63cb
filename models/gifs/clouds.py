"""Getting a scan ready for a network: its stray points, and its density."""

import math

import numpy as np
import torch
from scipy.spatial import KDTree

from models.gifs.lattice import MOST_RESOLUTION, SIDE, STRIDES

# Among random points on a surface, the disc out to the 16th neighbour has this median area, in areas per point.
MEDIAN_DISC = 15.67
WIDEST_DISC = 24.3  # and 97 in 100 of those discs are smaller than this
SPARSE_CUBE = 0.55  # spacings. Smaller cubes leave cracks.
NOISY_CUBE = 0.8  # times the noise. Smaller cubes find surfaces in it.
MERGED_CELL = 0.6  # cubes
CLEAN_CELL = 0.45
NOISY_CELL = 0.83  # times the noise
POINTS_A_CUBE = 2.5  # on average, among the cubes that hold any
FLAT = 0.3  # a patch's thickness over its width
FLATTER = 15  # per cent of the patches, which lie on no edge or thin part
STRAY = 2.5  # times as far to its neighbours as they have to theirs
STRAY_REACH = 4  # the neighbour that this is measured to
STRAY_NEIGHBOURS = 12
STRAY_ROUNDS = 6


def isolation(points: np.ndarray) -> np.ndarray:
    """(N,): each point's distance to its eighth neighbour, over the median of that."""
    tree = KDTree(points, balanced_tree=False)
    reach = tree.query(points[tree.indices], [9], workers=torch.get_num_threads())[0][:, 0]  # in order: it is faster
    return reach[np.argsort(tree.indices)] / np.median(reach)


def spacing(points: np.ndarray) -> float:
    """The square root of the surface's area per point, if they lie at random."""
    reach = KDTree(points, balanced_tree=False).query(points[:: max(len(points) // 2000, 1)], [17])[0]
    return float(np.median(reach)) * math.sqrt(math.pi / MEDIAN_DISC)


def sparsest_spacing(points: np.ndarray) -> float:
    """`spacing`, where the cloud is thin. On an even cloud the two are the same."""
    reach = KDTree(points, balanced_tree=False).query(points[:: max(len(points) // 2000, 1)], [17])[0]
    return float(np.percentile(reach, 97)) * math.sqrt(math.pi / WIDEST_DISC)


def suited_resolution(points: np.ndarray) -> int:
    """Cubes a little smaller than the points' spacing. Much smaller ones add cracks, and no detail."""
    return int(np.clip(8 * round(SIDE / (0.9 * spacing(points)) / 8), 120, 160))


def remoteness(places: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Each place's distance from the cloud, in spacings: the local one, or the whole cloud's if that is larger."""
    return _nearest_in_spacings(places, points, exact_from=1)[1]


def drawn_in(places: np.ndarray, points: np.ndarray, reach: float) -> np.ndarray:
    """Each place moved towards its nearest point, until its `remoteness` is at most `reach`."""
    nearest, ratios = _nearest_in_spacings(places, points, exact_from=reach)
    excess = 1 - reach / np.maximum(ratios, reach)
    return places + excess[:, None] * (points[nearest] - places)


def _nearest_in_spacings(places: np.ndarray, points: np.ndarray, exact_from: float) -> tuple[np.ndarray, np.ndarray]:
    """Each place's nearest point, and how far that is. Below `exact_from`, the local spacing is not looked up."""
    tree = KDTree(points, balanced_tree=False)
    workers = torch.get_num_threads()
    gaps, nearest = tree.query(places, workers=workers)
    ratios = gaps / spacing(points)
    far = ratios > exact_from
    # At a rim the neighbours fill only half a disc, so this is the spacing there too.
    local = tree.query(points[nearest[far]], [17], workers=workers)[0][:, 0] * math.sqrt(math.pi / MEDIAN_DISC / 2)
    ratios[far] = np.minimum(ratios[far], gaps[far] / local)
    return nearest, ratios


def thinned(points: np.ndarray, cell: float) -> np.ndarray:
    """The mean of the points in each cell of a grid, which also averages out noise."""
    _, cells = np.unique(cells_of(points, cell), return_inverse=True)
    return np.stack([np.bincount(cells, axis) for axis in points.T], axis=1) / np.bincount(cells)[:, None]


def suited_cell(points: np.ndarray, cube: float) -> float:
    """For `merged`. A point's neighbours must reach right across the noise, and a clean cloud keeps more detail."""
    thickness = noise(points)
    return max(min(CLEAN_CELL * cube + thickness, MERGED_CELL * cube), NOISY_CELL * thickness)


def merged(points: np.ndarray, cell: float) -> np.ndarray:
    """(M, 4): the cloud as the scan network reads it. The points of a cell become their mean, and then their number."""
    _, cells, counts = np.unique(cells_of(points, cell), return_inverse=True, return_counts=True)
    return np.stack([*(np.bincount(cells, axis) / counts for axis in points.T), counts], axis=1)


def cells_of(points: np.ndarray, cell: float) -> np.ndarray:
    """(N,): the number of each point's cell, in a grid that starts at the cloud's lowest corner."""
    return ((points - points.min(0)) / cell).astype(np.int64) @ STRIDES


def roughness(tree: KDTree) -> np.ndarray:
    """(N,): how thick the flatter patches are, among the 2,000 points round each. It is 0 on a clean surface."""
    workers = torch.get_num_threads()
    in_order = tree.data[tree.indices]  # every nth of these is an even sample
    probes = in_order[::20]
    patches = tree.data[tree.query(probes, range(1, min(10, tree.n) + 1), workers=workers)[1]]  # (N / 20, 10, 3)
    variances = _principal_variances(patches)
    thickness = np.sqrt(variances[:, 0] / (variances.sum(1) + 1e-300))

    regions = in_order[::200]
    in_region = KDTree(probes).query(regions, range(1, min(100, len(probes)) + 1), workers=workers)[1]
    return np.percentile(thickness[in_region], 20, axis=1)[KDTree(regions).query(tree.data, workers=workers)[1]]


def strays(points: np.ndarray) -> np.ndarray:
    """Whether each point is much lonelier than its own neighbours are. A scan's far parts are sparse, but all alike."""
    tree = KDTree(points, balanced_tree=False)
    workers = torch.get_num_threads()
    reach = np.empty(len(points))
    neighbours = np.empty((len(points), STRAY_NEIGHBOURS), np.int32)
    for part in np.array_split(tree.indices, len(points) // 2**18 + 1):  # in the tree's order: it is faster
        lengths, nearest = tree.query(points[part], STRAY_NEIGHBOURS + 1, workers=workers)
        reach[part] = lengths[:, STRAY_REACH]
        neighbours[part] = nearest[:, 1:]

    # Beside a dense patch every point is lonelier than its neighbours, so it must be lonely for this cloud as well.
    lonely = np.flatnonzero(reach > 2 * np.median(reach))
    is_denser = reach[lonely, None] > STRAY * reach[neighbours[lonely]]  # (lonely, STRAY_NEIGHBOURS)
    is_stray = np.zeros(len(points), bool)
    for _ in range(STRAY_ROUNDS):  # far from any surface, a stray's neighbours are other strays
        is_stray[lonely] = (is_denser | is_stray[neighbours[lonely]]).mean(1) >= 0.5
    return is_stray


def suited_cube(points: np.ndarray) -> float:
    """The side of a cube for this cloud, in the unit frame.

    A large cloud gets about a triangle for each point. A small one can afford more, unless it is sparse or noisy.
    """
    cube = 2 * spacing(points)
    for _ in range(4):  # the number of cubes on a surface falls with the square of their side
        cube = max(cube, SIDE / MOST_RESOLUTION)
        cube *= math.sqrt(len(np.unique(cells_of(points, cube))) * POINTS_A_CUBE / len(points))
    thickness = noise(points)
    cube = min(max(cube, 1.5 * thickness), SIDE / suited_resolution(points))
    return max(cube, SPARSE_CUBE * spacing(points), NOISY_CUBE * thickness, SIDE / MOST_RESOLUTION)


def noise(points: np.ndarray) -> float:
    """The thickness of the flatter patches, at the smallest size at which they are flat, or else at their flattest."""
    tree = KDTree(points, balanced_tree=False)
    probes = points[:: max(len(points) // 200, 1)]
    found: list[tuple[float, float]] = []
    for count in (16, 32, 64, 128, 256, 512, 2048):
        if count < len(points) / 10 or not found:
            deviations = np.sqrt(_principal_variances(points[tree.query(probes, count)[1]]))
            ratio = np.percentile(deviations[:, 0] / (deviations[:, 1] + 1e-300), FLATTER)
            by_chance = 1.2 / math.sqrt(count)  # few points look flat even in a ball
            found.append((0 if ratio < FLAT else ratio + by_chance, float(np.percentile(deviations[:, 0], FLATTER))))
            if ratio < FLAT:
                break
    return min(found)[1]


def _principal_variances(patches: np.ndarray) -> np.ndarray:
    """(N, K, 3) to (N, 3), in rising order."""
    spread = patches - patches.mean(1, keepdims=True)
    return np.linalg.eigvalsh(spread.transpose(0, 2, 1) @ spread / patches.shape[1]).clip(min=0)


def colours_at(places: np.ndarray, points: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """uint8 (P, 3): for each place, the mean colour of its four nearest points. The nearer ones count more."""
    tree = KDTree(points, balanced_tree=False)
    parts = []
    for part in np.array_split(places, len(places) // 2**18 + 1):
        lengths, nearest = tree.query(part, 4, workers=torch.get_num_threads())
        weights = 1 / (lengths**2 + 1e-30)
        parts.append(np.einsum("pk,pkc->pc", weights / weights.sum(1, keepdims=True), colours[nearest]))
    return np.concatenate(parts).round().astype(np.uint8)
