"""The latent codec's time to encode and decode a photo on one core, beside AVIF's at the nearest size."""

import io
import os
from bisect import bisect
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from threadpoolctl import threadpool_limits

from benchmarks.measure import Row, demo_run, duration, interleaved, ratio
from data.builtin import scikit_image_files
from data.images import open_rgb
from models.latent.decoder import decode
from models.latent.encoder import Encoder
from models.latent.prior import LatentPrior
from pipelines.inr.apply import SEARCHES
from pipelines.inr.checkpoint import load_prior
from pipelines.inr.folders import score
from pipelines.inr.other_codecs import SETTINGS, sweep
from tests.jobs import outside_path

SIZE = (512, 768)
PAYLOAD = 14_737  # 0.3 bpp


def trained_prior() -> Path:
    """The demo's run folder, trained if need be."""
    return demo_run("run_inr_compress.py", "latent-demo", "inr/latent")


def times(device: torch.device) -> Iterator[Row]:
    """Encoding at two efforts, and decoding."""
    file = outside_path("kodak/kodim05.png") or scikit_image_files(["coffee.png"])[0]
    picture = open_rgb(file).resize(SIZE[::-1])
    prior = load_prior(trained_prior()).prior
    assert isinstance(prior, LatentPrior)
    image = np.array(picture).transpose(2, 0, 1)
    codes = {}
    at = sweep("AVIF", image)
    quality = bisect(range(100), PAYLOAD, key=lambda quality: at(quality).size)  # the first that is larger

    def ours(effort: str) -> None:
        codes[effort] = Encoder(prior, SEARCHES[effort], device).encode(image, PAYLOAD).payload

    def avif() -> None:
        buffer = io.BytesIO()
        picture.save(buffer, "AVIF", quality=quality, **SETTINGS["AVIF"])
        codes["AVIF"] = buffer.getvalue()

    def row(name: str, our_times: list[float], their_times: list[float], effort: str) -> Row:
        own = f"{duration(our_times)}, {score(decode(prior, SIZE, codes[effort]), image):.2f} dB"
        theirs = f"{duration(their_times)}, {at(quality).psnr:.2f} dB in {at(quality).size:,} bytes, AVIF"
        return Row(f"Latent codec: {name}", own, theirs, f"{ratio(our_times, their_times):.3g}x the time")

    seconds = interleaved({"normal": lambda: ours("normal"), "fast": lambda: ours("fast"), "AVIF": avif}, 2, device)
    for effort in ("normal", "fast"):
        yield row(f"encoding {file.stem} at 0.3 bpp, `--effort {effort}`", seconds[effort], seconds["AVIF"], effort)
    readers = {
        "ours": lambda: decode(prior, SIZE, codes["normal"]),
        "AVIF": lambda: Image.open(io.BytesIO(codes["AVIF"])).convert("RGB"),
    }
    seconds = interleaved(readers, 5, device)
    yield row("decoding it", seconds["ours"], seconds["AVIF"], "normal")


def run(device: torch.device) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    trained_prior()
    cores = os.sched_getaffinity(0)
    with threadpool_limits(1):  # torch's and NumPy's
        os.sched_setaffinity(0, [min(cores)])  # for AVIF's decoder
        try:
            yield from times(device)
        finally:
            os.sched_setaffinity(0, cores)
