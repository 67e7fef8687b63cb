"""Writing a stack of see-through planes as binary glTF 2.0, which any viewer can orbit."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from data.meshes.glb import VERTEX_BUFFER, packed_glb

FURTHEST = 100.0  # metres. A plane beyond it is pulled in, or a viewer would frame the scene from kilometres away.
CORNERS = np.array([(0, 0), (0, 1), (1, 1), (0, 0), (1, 1), (1, 0)], "<f4")  # of two triangles, as texture coordinates
FLOAT = 5126  # glTF's numbers
CLAMP_TO_EDGE = 33071
UNLIT = "KHR_materials_unlit"


def planes_glb(planes: np.ndarray, depths: Sequence[float], camera: Sequence[float]) -> bytes:
    """`planes` are uint8 RGBA (D, H, W, 4) at `depths` in metres. Each fills the view of the camera at the origin.

    `camera` is (fx / W, fy / H, cx / W, cy / H). In the file it looks along -z, with y up.
    """
    fx, fy, cx, cy = camera
    binary = bytearray()
    views: list[dict[str, Any]] = []

    def add_view(contents: bytes, **about: int) -> int:
        views.append({"buffer": 0, "byteOffset": len(binary), "byteLength": len(contents), **about})
        binary.extend(contents + bytes(-len(contents) % 4))
        return len(views) - 1

    def accessor(rows: np.ndarray) -> dict[str, Any]:
        view = add_view(rows.astype("<f4").tobytes(), target=VERTEX_BUFFER)
        bounds = {"min": rows.min(0).tolist(), "max": rows.max(0).tolist()}
        return {"bufferView": view, "componentType": FLOAT, "count": len(rows), "type": f"VEC{rows.shape[1]}", **bounds}

    # One rectangle, as the camera sees it at a depth of 1. Each plane's node scales it and moves it to its depth, which
    # is what viewers sort see-through things by.
    u, v = CORNERS.T
    rectangle = np.column_stack([(u - cx) / fx, (cy - v) / fy, 0 * u]).astype("<f4")
    accessors = [accessor(rectangle), accessor(CORNERS)]
    pulled_in = _pulled_in(depths)

    images, materials, meshes, nodes = [], [], [], []
    for index, (plane, depth) in enumerate(zip(planes, pulled_in, strict=True)):
        file = io.BytesIO()
        Image.fromarray(plane).save(file, "PNG")
        images.append({"bufferView": add_view(file.getvalue()), "mimeType": "image/png"})
        materials.append(
            {
                "pbrMetallicRoughness": {"baseColorTexture": {"index": index}, "metallicFactor": 0},
                "alphaMode": "BLEND",
                "doubleSided": True,
                "extensions": {UNLIT: {}},
            }
        )
        meshes.append({"primitives": [{"attributes": {"POSITION": 0, "TEXCOORD_0": 1}, "material": index}]})
        nodes.append({"name": f"plane {index}", "mesh": index, "translation": [0, 0, -depth], "scale": [depth] * 3})
    nodes.append({"name": "the map's camera", "camera": 0})

    lens = {"yfov": 2 * math.atan(0.5 / fy), "aspectRatio": fy / fx, "znear": 0.05, "zfar": 10 * pulled_in[-1]}
    document = {
        "asset": {"generator": "Quintet", "version": "2.0"},
        "extensionsUsed": [UNLIT],
        "scene": 0,
        "scenes": [{"nodes": list(range(len(nodes)))}],
        "nodes": nodes,
        "cameras": [{"type": "perspective", "perspective": lens}],
        "meshes": meshes,
        "materials": materials,
        "textures": [{"source": index, "sampler": 0} for index in range(len(images))],
        "samplers": [{"wrapS": CLAMP_TO_EDGE, "wrapT": CLAMP_TO_EDGE}],
        "images": images,
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{"byteLength": len(binary)}],
    }
    return packed_glb(document, bytes(binary))


def _pulled_in(depths: Sequence[float]) -> list[float]:
    """The last plane is the sky's. It stays behind the others."""
    *others, last = depths
    return [*others, min(last, max(FURTHEST, 2 * max(others, default=0)))]
