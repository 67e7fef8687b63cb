"""Writing a mesh as binary glTF 2.0. trimesh would keep 8 bits of linear light, which bands a dark scan."""

import json
import struct
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from models.surface import Mesh

COMPONENT_TYPES = {"<f4": 5126, "<u2": 5123, "<u4": 5125}  # glTF's number for each of numpy's types
VERTEX_BUFFER = 34962
INDEX_BUFFER = 34963
UPRIGHT: dict[tuple[float, ...], Rotation] = {  # for each way that a scan can be up
    (0, 1, 0): Rotation.identity(),
    (0, 0, 1): Rotation.from_euler("x", -90, degrees=True),
    (0, -1, 0): Rotation.from_euler("x", 180, degrees=True),
}


def glb_bytes(
    mesh: Mesh, note: str, normals: np.ndarray | None, colours: np.ndarray | None, up: tuple[float, float, float]
) -> bytes:
    """The file's contents. Its vertices are float32, so they are stored about their centre, and a node moves them.

    In glTF y is up, so the node also turns the axis `up` there.
    """
    document: dict[str, Any] = {"asset": {"generator": note, "version": "2.0"}, "scene": 0, "scenes": [{}]}
    if not len(mesh.triangles):
        return packed_glb(document, b"")

    centre = (mesh.vertices.min(0) + mesh.vertices.max(0)) / 2
    positions = (mesh.vertices - centre).astype("<f4")
    arrays = {"POSITION": positions}
    if normals is not None:
        arrays["NORMAL"] = normals.astype("<f4")
    if colours is not None:
        levels = np.arange(256) / 255
        linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)  # from sRGB
        rgba = np.pad(linear[colours], ((0, 0), (0, 1)), constant_values=1)  # a row must be a multiple of 4 bytes
        arrays["COLOR_0"] = np.round(65535 * rgba).astype("<u2")
    attributes = {name: index for index, name in enumerate(arrays)}
    arrays["indices"] = mesh.triangles.astype("<u4").reshape(-1, 1)

    views = []
    accessors: list[dict[str, Any]] = []
    offset = 0
    for index, (name, rows) in enumerate(arrays.items()):
        target = INDEX_BUFFER if name == "indices" else VERTEX_BUFFER
        views.append({"buffer": 0, "byteOffset": offset, "byteLength": rows.nbytes, "target": target})
        accessor = {
            "bufferView": index,
            "componentType": COMPONENT_TYPES[rows.dtype.str],
            "normalized": name == "COLOR_0",
            "count": len(rows),
            "type": "SCALAR" if name == "indices" else f"VEC{rows.shape[1]}",
        }
        accessors.append(accessor)
        offset += rows.nbytes
    accessors[0] |= {"min": positions.min(0).tolist(), "max": positions.max(0).tolist()}

    turn = UPRIGHT[up]
    document |= {
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, "rotation": turn.as_quat().tolist(), "translation": turn.apply(centre).tolist()}],
        "meshes": [{"primitives": [{"attributes": attributes, "indices": len(attributes), "material": 0}]}],
        "materials": [{"pbrMetallicRoughness": {"metallicFactor": 0}, "doubleSided": True}],
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{"byteLength": offset}],
    }
    return packed_glb(document, b"".join(rows.tobytes() for rows in arrays.values()))


def packed_glb(document: dict[str, Any], binary: bytes) -> bytes:
    """A file of this JSON document and its one buffer, whose length must be a multiple of 4."""
    text = json.dumps(document).encode()
    text += b" " * (-len(text) % 4)
    chunks = [struct.pack("<I4s", len(text), b"JSON"), text]
    if binary:
        chunks += [struct.pack("<I4s", len(binary), b"BIN\0"), binary]
    return b"".join([struct.pack("<4sII", b"glTF", 2, 12 + sum(map(len, chunks))), *chunks])
