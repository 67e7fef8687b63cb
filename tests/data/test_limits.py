"""Each stated limit refuses a file just over it, in a process that has too little memory to load that file."""

import gzip
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from data.inr.bitstream import Stream
from tests.jobs import ROOT

CAPPED = """
import re, resource, runpy, sys
import torch._dynamo, trimesh, scipy.spatial
now = 1024 * int(re.findall(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[0])
resource.setrlimit(resource.RLIMIT_DATA, (now + 2**28,) * 2)
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
FIXTURES, POINTS = ROOT / "tests/fixtures", 20_000_001


def png(side):
    Image.new("RGB", (1, 1)).save(buffer := io.BytesIO(), "PNG")
    file = buffer.getvalue()
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def npy(kind, *shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": kind, "fortran_order": False, "shape": shape})
    return file.getvalue()


PLY = f"ply\nformat binary_little_endian 1.0\nelement vertex {POINTS}\n" + "property double %s\n" * 3 % tuple("xyz")
ENCODE = f"run_inr_compress.py encode FILE --checkpoint {FIXTURES}/latent_v1_prior.safetensors"
MESH, RENDER = "train_gifs.py generate FILE --checkpoint gifs.pt", "train_gvs.py render --checkpoint gvs.pt"
CASES = {  # name: (its start, its size, the command, words of the message)
    "a.png": (lambda: png(10_001), 0, ENCODE, "100,000,000 pixels"),
    "holo.png": (lambda: png(10_001), 0, "train_holo.py generate FILE --method gs --slm 64 64", "100,000,000 pixels"),
    "slm.png": (lambda: png(1), 0, "train_holo.py generate FILE --method gs --slm 4097 4096", "16,777,216 pixels"),
    "map.png": (lambda: png(5793), 0, f"{RENDER} FILE", "33,554,432 pixels"),
    "images.npy": (lambda: npy("|u1", 1, 10_001, 10_000, 3), 2**29, "train_ddpm.py --data-dir FILE", "100,000,000"),
    "a.yaml": (bytes, 2**30, "train_ddpm.py --config FILE", "256 KiB"),
    "poses.txt": (bytes, 2**30, f"{RENDER} {FIXTURES}/gvs_v1.png --path FILE", "1024 KiB"),
    "path.txt": (lambda: b"0 0 0\n" * 2001, 0, f"{RENDER} {FIXTURES}/gvs_v1.png --path FILE", "1 to 2,000"),
    "a.inr": (bytes, 2**30, ENCODE.replace("encode", "decode"), "64 MiB"),
    "b.inr": (lambda: Stream((10_001, 10_000), bytes(9)).to_bytes(b""), 0, ENCODE.replace("encode", "decode"), "limit"),
    "a.xyz": (bytes, 2**31 + 1, MESH, "2 GiB"),
    "b.xyz": (lambda: b"1 2 3\n" * (POINTS + 50), 0, MESH, "20,000,000"),
    "a.obj": (lambda: b"\nv 1 2 3" * (POINTS + 50), 0, MESH, "20,000,000"),
    "a.npy": (lambda: npy("<f8", POINTS, 3), 24 * POINTS + 128, MESH, "20,000,000"),
    "a.ply": (lambda: f"{PLY}end_header\n".encode(), 24 * POINTS + 200, MESH, "20,000,000"),
    "a.stl": (lambda: bytes(80) + struct.pack("<I", POINTS), 84 + 50 * POINTS, MESH, "20,000,000"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_file_over_a_limit_is_refused_before_it_is_loaded(jobs, tmp_path, name):
    start, size, command, words = CASES[name]
    with (tmp_path / name).open("wb") as file:
        file.truncate(max(file.write(start()), size))  # the rest takes no room on the disk
    for model, fixture in (("gifs.pt", "gifs_v1_smoke.pt.gz"), ("gvs.pt", "gvs_v1.pt.gz")):
        (tmp_path / model).write_bytes(gzip.decompress((FIXTURES / fixture).read_bytes()))
    (tmp_path / "capped.py").write_text(CAPPED)
    script, *flags = command.replace("FILE", name).split()
    jobs.start(tmp_path / "capped.py", ROOT / script, *flags).fails(2, words)
    (tmp_path / name).unlink()
