"""The shipped photo codec on one core: its time beside AVIF's at the nearest size, and its growth with the pixels."""

import io
import os
import tempfile
from bisect import bisect
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from threadpoolctl import threadpool_limits

from benchmarks.measure import Row, demo_run, duration, interleaved, probe, ratio
from data.images import open_rgb
from data.made_up.builtin import scikit_image_files
from pipelines import inr
from pipelines.inr.baselines import SETTINGS, sweep
from pipelines.inr.files import score
from pipelines.inr.options import TuneName
from tests.jobs import Jobs, outside_path

SIZE = (512, 768)
BYTES = 14_745  # 0.3 bpp
SMALL = (1000, 1000)
LARGE = (3000, 4000)


def trained_prior() -> Path:
    """The run folder of the demo's latent model, trained if need be."""
    return demo_run("examples/train_photo_codec.py", "demo", "inr/latent")


def times(file: Path, device: torch.device) -> Iterator[Row]:
    """Encoding and decoding, for each aim, at `--effort normal`."""
    picture = open_rgb(file).resize(SIZE[::-1])
    image = np.array(picture).transpose(2, 0, 1)
    codec = inr.load(device=device)
    codes = {}
    at = sweep("AVIF", image)
    quality = bisect(range(100), BYTES, key=lambda quality: at(quality).size)  # the first that is larger

    def ours(tune: TuneName) -> None:
        codes[str(tune)] = codec.encode(picture, size=BYTES, tune=tune, effort="normal")

    def avif() -> None:
        buffer = io.BytesIO()
        picture.save(buffer, "AVIF", quality=quality, **SETTINGS["AVIF"])
        codes["AVIF"] = buffer.getvalue()

    def row(name: str, seconds: dict[str, list[float]], tune: str) -> Row:
        own = f"{duration(seconds[tune])}, {score(codec.decode(codes[tune]).numpy(), image):.2f} dB"
        theirs = f"{duration(seconds['AVIF'])}, {at(quality).psnr:.2f} dB in {at(quality).size:,} bytes, AVIF"
        times_as_long = f"{ratio(seconds[tune], seconds['AVIF']):.3g}x the time"
        return Row(f"Photo codec: {name}, `--tune {tune}`", own, theirs, times_as_long)

    writers = {"eye": lambda: ours("eye"), "psnr": lambda: ours("psnr"), "AVIF": avif}
    readers = {
        "eye": lambda: codec.decode(codes["eye"]),
        "psnr": lambda: codec.decode(codes["psnr"]),
        "AVIF": lambda: Image.open(io.BytesIO(codes["AVIF"])).convert("RGB"),
    }
    for name, ways, rounds in ((f"encoding {file.stem} at 0.3 bpp", writers, 2), ("decoding it", readers, 15)):
        seconds = interleaved(ways, rounds, device)
        for tune in ("eye", "psnr"):
            yield row(name, seconds, tune)


def growth() -> Iterator[Row]:
    """Both commands on a megapixel and on twelve, which repeat it."""
    tile = np.array(open_rgb(scikit_image_files(["coffee.png"])[0]))
    tile = np.pad(tile, [(0, SMALL[0] - tile.shape[0]), (0, SMALL[1] - tile.shape[1]), (0, 0)], "symmetric")
    results = {}
    for size in (SMALL, LARGE):
        with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
            more = [(0, size[0] - SMALL[0]), (0, size[1] - SMALL[1]), (0, 0)]
            Image.fromarray(np.pad(tile, more, "symmetric")).save(jobs.folder / "photo.bmp")
            for command in (["encode", "photo.bmp", "--bpp", "0.3"], ["decode", "encoded"]):
                results[command[0], size] = probe(jobs, "run_inr_compress.py", *command, "--device", "cpu", threads=1)
    for name in ("encode", "decode"):
        large, small = (results[name, size] for size in (LARGE, SMALL))
        own, baseline = (f"{one['seconds']:.1f} s, {one['mib']:,.0f} MiB" for one in (large, small))
        times_as_long = f"{large['seconds'] / small['seconds']:.1f}x the time"
        yield Row(f"Photo codec: `{name}` on 12 megapixels", own, f"{baseline}, on 1", times_as_long)


def run(device: torch.device) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    cores = os.sched_getaffinity(0)
    with threadpool_limits(1):  # torch's and NumPy's
        os.sched_setaffinity(0, [max(cores)])  # for AVIF's decoder
        try:
            yield from times(outside_path("kodak/kodim05.png") or scikit_image_files(["coffee.png"])[0], device)
            yield from growth()
        finally:
            os.sched_setaffinity(0, cores)
