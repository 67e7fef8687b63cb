"""Choosing each cube's labelling from its 28 flags: by itself, as in the paper, or in agreement with its neighbours."""

import math

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from models.gifs.cubes import PATTERNS, SEPARATES
from models.gifs.lattice import STRIDES, find, indices

ROUNDS = 15
CLASH = math.exp(-12)  # the chance that two cubes differ about their face. Above 0, so true rims stay open.
CHUNK = 2048  # cubes at a time, whose 128 scores stay in a core's cache


def own_labellings(flags: np.ndarray) -> np.ndarray:
    """(N, 28) to (N,): the least sum of b over the pairs that stay together, and of 1 - b over those that part."""
    separates = torch.from_numpy(SEPARATES).T
    return torch.cat([((2 * part - 1) @ separates).argmax(1) for part in torch.from_numpy(flags).split(CHUNK)]).numpy()


def agreed_labellings(cubes: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Like `own_labellings`, but neighbours cut their common face alike where they can. `cubes` are sorted."""
    own = own_labellings(flags)
    agreed = np.zeros(len(cubes), np.int64)
    active = flags.max(1) > 0.25
    if active.any():
        agreed[active] = _propagate_beliefs(cubes[active], torch.from_numpy(flags[active]))

    # Agreement erases wires thinner than a cube. Where it left nothing within two cubes, take back what it erased.
    emptied = np.flatnonzero((own > 0) & (agreed == 0))
    places = indices(cubes[emptied])
    lost = places[~_within_two(places, indices(cubes[agreed > 0]))]
    rescued = emptied[_within_two(places, lost)]
    agreed[rescued] = own[rescued]
    return agreed


def _within_two(places: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.isfinite(KDTree(others, balanced_tree=False).query(places, distance_upper_bound=2.01)[0])


def _propagate_beliefs(cubes: np.ndarray, flags: Tensor) -> np.ndarray:
    """Loopy belief propagation. A message is a log weight for each of a face's 8 patterns of cuts."""
    count = len(cubes)
    one_hot = torch.eye(8)[PATTERNS].flatten(1)  # (128, 6 * 8)
    weights = torch.cat([torch.from_numpy(SEPARATES), one_hot], dim=1).T
    neighbours = find(cubes, cubes[:, None] + np.outer(STRIDES, (-1, 1)).ravel())  # (N, 6), in the order of FACES
    facing = torch.from_numpy(6 * neighbours + (np.arange(6) ^ 1)).flatten()  # the neighbour's side of each face

    evidence = torch.cat([2 * flags - 1, flags.new_zeros(count, 48)], dim=1)  # evidence @ weights scores labellings
    messages = evidence[:, 28:]  # a view, so new messages change the evidence
    beliefs = flags.new_zeros(count + 1, 6, 8)
    beliefs[count, :, 0] = 1  # a missing cube is not cut
    for _ in range(ROUNDS):
        for part, theirs in zip(evidence.split(CHUNK), beliefs[:count].split(CHUNK), strict=True):
            scores = part @ weights
            chances = scores.sub_(scores.amax(1, keepdim=True)).clamp_(min=-60).exp_()  # denormal numbers are slow
            by_face = (chances @ one_hot).mul_(part[:, 28:].neg().exp_()).view(-1, 6, 8)  # less what that face was told
            torch.div(by_face, by_face.sum(2, keepdim=True), out=theirs)
        incoming = beliefs.view(-1, 8).index_select(0, facing).add_(CLASH).log_()
        messages.lerp_(incoming.view(count, 48), 0.5)  # damped, or they would oscillate
    return torch.cat([(part @ weights).argmax(1) for part in evidence.split(CHUNK)]).numpy()
