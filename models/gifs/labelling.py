"""Choosing each cube's labelling from its 28 flags: by itself, as in the paper, or in agreement with its neighbours."""

import math

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from models.gifs.cubes import PATTERNS, SEPARATES
from models.gifs.lattice import find, indices
from models.gifs.octree import NO_NEIGHBOUR, fallen_together, neighbours_of

ROUNDS = 15
LIKELY = 0.25  # a cube with no flag above this is not cut
NEVER = -100.0  # the evidence for a cut between a leaf and itself
CLASH = math.exp(-12)  # the chance that two cubes differ about their face. Above 0, so true rims stay open.
CHUNK = 2048  # cubes at a time, whose 128 scores stay in a core's cache


def own_labellings(flags: np.ndarray) -> np.ndarray:
    """(N, 28) to (N,): the least sum of b over the pairs that stay together, and of 1 - b over those that part."""
    separates = torch.from_numpy(SEPARATES).T
    return torch.cat([((2 * part - 1) @ separates).argmax(1) for part in torch.from_numpy(flags).split(CHUNK)]).numpy()


def agreed_labellings(cubes: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Like `own_labellings`, but neighbours cut their common face alike where they can. `cubes` are sorted."""
    sizes = np.ones((len(cubes), 8), np.uint8)
    return with_wires(cubes, own_labellings(flags), beliefs(cubes, flags, sizes), sizes)


def beliefs(cubes: np.ndarray, flags: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """(N,): the labellings on which the sorted `cubes` agree. `sizes` (N, 8) are their leaves' (octree.py)."""
    agreed = np.zeros(len(cubes), np.int64)
    active = flags.max(1) > LIKELY
    if active.any():
        agreed[active] = _propagate_beliefs(cubes[active], torch.from_numpy(flags[active]), sizes[active])
    return agreed


def with_wires(cubes: np.ndarray, own: np.ndarray, agreed: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Agreement erases wires thinner than a cube. Where it left nothing within two cubes, take back what it erased."""
    emptied = np.flatnonzero((own > 0) & (agreed == 0))
    places = indices(cubes[emptied])
    reach = 2.01 * sizes[emptied].max(1, initial=1)

    def is_near(others: np.ndarray) -> np.ndarray:
        tree = KDTree(others, balanced_tree=False)
        return tree.query(places, distance_upper_bound=reach.max(initial=0))[0] < reach

    lost = places[~is_near(indices(cubes[agreed > 0]))]
    rescued = emptied[is_near(lost)]
    labellings = agreed.copy()
    labellings[rescued] = own[rescued]
    return labellings


def _propagate_beliefs(cubes: np.ndarray, flags: Tensor, sizes: np.ndarray) -> np.ndarray:
    """Loopy belief propagation. A message is a log weight for each of a face's 8 patterns of cuts."""
    count = len(cubes)
    one_hot = torch.eye(8)[PATTERNS].flatten(1)  # (128, 6 * 8)
    weights = torch.cat([torch.from_numpy(SEPARATES), one_hot], dim=1).T
    beyond = neighbours_of(cubes, sizes)  # (N, 6), in the order of FACES
    neighbours = np.where(beyond == NO_NEIGHBOUR, count + 1, find(cubes, beyond))
    facing = torch.from_numpy(6 * neighbours + (np.arange(6) ^ 1)).flatten()  # the neighbour's side of each face

    for_a_cut = (2 * flags - 1).masked_fill(torch.from_numpy(fallen_together(cubes, sizes)), NEVER)
    evidence = torch.cat([for_a_cut, flags.new_zeros(count, 48)], dim=1)  # evidence @ weights scores labellings
    messages = evidence[:, 28:]  # a view, so new messages change the evidence
    views = flags.new_zeros(count + 2, 6, 8)  # what each cube thinks of each of its faces
    views[count, :, 0] = 1  # a missing cube is not cut
    views[count + 1] = 1  # and a face with no area allows anything
    for _ in range(ROUNDS):
        for part, theirs in zip(evidence.split(CHUNK), views[:count].split(CHUNK), strict=True):
            scores = part @ weights
            chances = scores.sub_(scores.amax(1, keepdim=True)).clamp_(min=-60).exp_()  # denormal numbers are slow
            by_face = (chances @ one_hot).mul_(part[:, 28:].neg().exp_()).view(-1, 6, 8)  # less what that face was told
            torch.div(by_face, by_face.sum(2, keepdim=True), out=theirs)
        incoming = views.view(-1, 8).index_select(0, facing).add_(CLASH).log_()
        messages.lerp_(incoming.view(count, 48), 0.5)  # damped, or they would oscillate
    return torch.cat([(part @ weights).argmax(1) for part in evidence.split(CHUNK)]).numpy()
