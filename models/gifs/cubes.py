"""The tables of one cube. Corner c is at (c >> 2, c >> 1 & 1, c & 1), and a labelling puts each on one of two sides.

Labels are local to a cube and known only up to a flip, so corner 0 always has label 0, which leaves 128 labellings.
The usual marching-cubes tables treat a labelling and its flip differently, and would crack; this one is derived.
"""

from collections import defaultdict
from itertools import combinations

import numpy as np

CORNERS = np.array([(c >> 2, c >> 1 & 1, c & 1) for c in range(8)])
PAIRS = np.array(list(combinations(range(8), 2)))  # (28, 2)
EDGES = [(a, b) for a, b in PAIRS.tolist() if (a ^ b).bit_count() == 1]  # 12
# Face 2 axis + side. Opposite faces list their corners in the same order, so neighbouring cubes read a face alike.
FACES = [[c for c in range(8) if CORNERS[c, axis] == side] for axis in range(3) for side in (0, 1)]

LABELS = (2 * np.arange(128)[:, None] >> np.arange(8)) & 1  # (128, 8); the first, which cuts nothing, wins ties
SEPARATES = (LABELS[:, PAIRS[:, 0]] != LABELS[:, PAIRS[:, 1]]).astype(np.float32)  # (128, 28)
# (128, 6): which of its 8 patterns of cuts a labelling gives each face. 0 is uncut.
PATTERNS = np.stack([(LABELS[:, face[1:]] != LABELS[:, face[:1]]) @ (1, 2, 4) for face in FACES], axis=1)

Edge = tuple[int, int]


def _loops(labels: list[int]) -> list[list[Edge]]:
    """The closed paths in which the surface meets the cube's faces, as the edges that they pass."""
    joined: dict[Edge, list[Edge]] = defaultdict(list)
    for face in FACES:
        cut = [(a, b) for a, b in EDGES if a in face and b in face and labels[a] != labels[b]]
        segments = [cut] if cut else []
        if len(cut) == 4:  # cut off the first and the last corner, whatever their labels: so does the neighbour
            segments = [[edge for edge in cut if corner in edge] for corner in (face[0], face[3])]
        for one, other in segments:
            joined[one].append(other)
            joined[other].append(one)
    loops: list[list[Edge]] = []
    while joined:
        loop = [min(joined)]
        while True:
            onward = [edge for edge in joined.pop(loop[-1]) if edge in joined]
            if not onward:
                break
            loop.append(onward[0])
        loops.append(loop)
    return loops


def _triangulate(loop: list[Edge]) -> list[list[Edge]] | None:
    """With no diagonal in a face of the cube, where the neighbour might lay the same one. None if that cannot be."""

    def allowed(part: list[Edge]) -> bool:
        return len(part) == 2 or not any({*part[0], *part[-1]} <= set(face) for face in FACES)

    if len(loop) == 2:
        return []
    for apex in range(1, len(loop) - 1):
        parts = loop[: apex + 1], loop[apex:]
        if all(map(allowed, parts)):
            left, right = map(_triangulate, parts)
            if left is not None and right is not None:
                return [*left, [loop[0], loop[apex], loop[-1]], *right]
    return None


def _case_table() -> np.ndarray:
    table = np.full((128, 6, 3), -1, np.int8)
    for case, labels in enumerate(LABELS.tolist()):
        triangles = [triangle for loop in _loops(labels) for triangle in _triangulate(loop) or []]
        for row, triangle in enumerate(triangles):
            table[case, row] = [EDGES.index(edge) for edge in triangle]
    return table


TRIANGLES = _case_table()  # (128, 6, 3): indices into EDGES, padded with -1


def cut_edges(labellings: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For the three vertices of each triangle in turn: the index of its cube, and its edge's lower and upper corner."""
    owners, rows = np.nonzero(TRIANGLES[labellings, :, 0] >= 0)
    low, high = np.array(EDGES, np.int8)[TRIANGLES[labellings[owners], rows].ravel()].T
    return owners.repeat(3), low, high
