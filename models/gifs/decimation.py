"""Fewer triangles for the same shape."""

import numpy as np

from common.errors import require
from models.gifs.topology import counts
from models.surface import Mesh


def decimated(mesh: Mesh, triangles: int) -> Mesh:
    """With about so many triangles, by quadric errors (Garland and Heckbert 1997). A closed mesh stays closed."""
    if len(mesh.triangles) <= triangles:
        return mesh
    faults = counts(mesh)
    if faults["boundary_edges"] or faults["non_manifold_edges"] or faults["clashing_edges"]:
        simplify = require("fast_simplification", "fast-simplification").simplify
        # Free rims shrink, so they are held unless they alone would take most of the triangles.
        holds_rims = faults["boundary_edges"] < triangles / 2
        vertices, kept = simplify(mesh.vertices, mesh.triangles, target_count=triangles, preserve_border=holds_rims)
    else:  # libigl's is far slower and takes only a manifold, but it keeps one
        qslim = require("igl", "libigl").qslim
        vertices, kept, _, _ = qslim(
            np.asfortranarray(mesh.vertices), np.asfortranarray(mesh.triangles, np.int32), triangles
        )
    return Mesh(np.ascontiguousarray(vertices, np.float64), np.ascontiguousarray(kept, np.int64))
