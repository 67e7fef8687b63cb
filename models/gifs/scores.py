"""How near a surface is to the truth, by samples of both, in the truth's unit frame."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree

from models.gifs.topology import counts, welded
from models.surface import Mesh

CONVENTIONS = {
    "chamfer": "10^4 (mean a^2 + mean c^2) / 2, where a is the distance from a sample of the result to the nearest"
    " sample of the truth, and c the reverse. The truth's longest side is 1, and the result is not rescaled.",
    "chamfer_l1": "(mean a + mean c) / 2",
    "f_0.005, f_0.01": "2 P R / (P + R) in percent; P is the share of a within that distance, and R the share of c",
    "normal_consistency": "the mean of |n . n'| over the same nearest samples, both ways",
    "floor": "the truth against other samples of itself: what a perfect result scores",
    "input cloud": "the points that the model was given, taken as the samples",
    "empty mesh": "a failure, which is scored as one point at the centre and stays in every mean",
}


class Samples(NamedTuple):
    """Points on a surface, (N, 3), and perhaps the unit normal at each."""

    points: np.ndarray
    normals: np.ndarray | None = None


def compare(result: Samples, truth: Samples) -> dict[str, float]:
    """The scores of CONVENTIONS."""
    a, in_truth = _nearest(result, truth)  # accuracy
    c, in_result = _nearest(truth, result)  # completeness
    scores = {"chamfer": 1e4 * (np.mean(a**2) + np.mean(c**2)) / 2, "chamfer_l1": (a.mean() + c.mean()) / 2}
    for reach in (0.005, 0.01):
        precision = np.mean(a <= reach)
        recall = np.mean(c <= reach)
        scores[f"f_{reach}"] = 200 * precision * recall / (precision + recall or 1)
    if result.normals is not None and truth.normals is not None:
        matches = (result.normals, truth.normals[in_truth]), (truth.normals, result.normals[in_result])
        scores["normal_consistency"] = np.mean([np.abs((one * other).sum(1)).mean() for one, other in matches])
    return {name: float(value) for name, value in scores.items()}


def _nearest(source: Samples, target: Samples) -> tuple[np.ndarray, np.ndarray]:
    """For each source point, the distance to the nearest target point, and its index."""
    return KDTree(target.points, balanced_tree=False).query(source.points, workers=torch.get_num_threads())


def score_mesh(mesh: Mesh, truth: Mesh, samples: int = 100_000, seed: int = 0) -> dict[str, float]:
    """A mesh's scores and `counts`. Its samples differ from the truth's, even if it is the truth."""
    empty = not len(mesh.triangles)
    ours = (np.zeros((1, 3)), np.zeros((1, 3))) if empty else mesh.sample(samples, np.random.default_rng([seed, 1]))
    return compare(Samples(*ours), _of_truth(truth, samples, seed)) | counts(welded(mesh))


def score_cloud(cloud: np.ndarray, truth: Mesh, samples: int = 100_000, seed: int = 0) -> dict[str, float]:
    """The scores of a cloud, whose points are taken as the samples."""
    return compare(Samples(cloud), _of_truth(truth, samples, seed))


def _of_truth(truth: Mesh, samples: int, seed: int) -> Samples:
    return Samples(*truth.sample(samples, np.random.default_rng([seed, 0])))
