"""Encoding images into a folder of .inr files, so that a stopped job goes on where it was; and decoding one.

Beside NAME.inr lies NAME.inr.json (version 1), which says what it was made from, by the image's name and digest.
Decoding does not need it.
"""

import hashlib
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from common.errors import InputError
from common.outputs import Outputs
from common.runtime import slurm
from common.runtime.files import digest_of, write_json
from common.runtime.output_records import Sources
from data.inr.bitstream import MAX_BYTES, Stream, read_stream, unpack
from data.inr.pictures import Picture
from data.inr.signal_files import SUFFIX_OF
from data.inr.signals import Kind, Signal, form_of, plane_type, psnr, rebuilt
from models.codec.context.prior import ContextPrior
from models.codec.latent import decoder as latent_decoder
from models.codec.latent.prior import LatentPrior
from models.inr.decoder import decode
from models.inr.prior import Prior
from pipelines.inr import screenshots
from pipelines.inr.model import AnyPrior, PriorFile, reading_for

RECORD_VERSION = 1


@dataclass(frozen=True)
class Task:
    """One file to write."""

    picture: Picture
    payload: int  # bytes, without the header
    path: Path
    psnr: float | None = None  # to reach; `payload` is then only the first guess
    quality: int | None = None  # of a context prior; `payload` then plays no part

    @property
    def decoded_path(self) -> Path:
        """Where `evaluate` puts what the file decodes to."""
        return self.path.with_suffix(SUFFIX_OF[self.picture.kind])


def payload_of(prior: AnyPrior, picture: Picture, file_bytes: int | None, bpp: float | None) -> int:
    """The payload of a file of exactly so many bytes, or of the largest within `bpp`, or else at the prior's rate."""
    extra = picture.overhead
    pixels = math.prod(picture.size)
    least, usual, most = prior.payloads(picture.size)
    most = min(most, MAX_BYTES - extra)
    if file_bytes is None and bpp is None:
        return min(usual, most)
    wanted = file_bytes if file_bytes is not None else math.floor((bpp or 0) * pixels / 8 + 1e-6)
    if not least <= wanted - extra <= most:
        lowest = math.ceil(8000 * (least + extra) / pixels) / 1000
        highest = math.floor(8000 * (most + extra) / pixels) / 1000
        advice = " For another rate, train a prior with --bpp or --bytes." if isinstance(prior, Prior) else ""
        if picture.extra_bytes > least:
            advice += f" Its transparency and metadata take {picture.extra_bytes} of those: see --strip and --as-rgb."
        raise InputError(
            f"this prior cannot code {picture.source} in {wanted} bytes: it serves {least + extra} to"
            f" {most + extra} bytes ({lowest:g} to {highest:g} bpp) at that size.{advice}"
        )
    return wanted - extra


def tasks_of(
    picture: Picture,
    files: Mapping[str, PriorFile],
    file_bytes: int | None,
    bpp: float | None,
    output: Path,
    rate: str,
    quality: int | None = None,
) -> dict[str, Task]:
    """For `evaluate`: a task for each model, all at the size that the first has."""
    tasks: dict[str, Task] = {}
    for model, file in files.items():
        folder = output / "files" / rate.replace(" ", "_") / (model if tasks else "")
        payload = payload_of(file.prior, picture, file_bytes, bpp)
        tasks[model] = Task(picture, payload, folder / f"{picture.stem}.inr", quality=quality)
        file_bytes = tasks[model].payload + picture.overhead
    return tasks


def score(decoded: np.ndarray, image: np.ndarray) -> float:
    """The PSNR of planes, whose peak is their type's."""
    return psnr(Signal("picture", decoded), Signal("picture", image), np.iinfo(image.dtype).max)


def encode_batch(
    tasks: Sequence[Task],
    prior: AnyPrior,
    settings: str,
    outputs: Outputs,
    encode: Callable[[list[Task], list[np.ndarray]], list[bytes]],
) -> list[dict[str, Any]]:
    """Write the files that are not there yet, and return each one's record. Its PSNR is that of decoding the file."""
    signals = [task.picture.read() for task in tasks]
    images = [signal.planes(reading_for(prior).channels) for signal in signals]
    extras = [signal.extras() for signal in signals]
    keys = [_key(*made_from, prior, settings) for made_from in zip(tasks, images, extras, strict=True)]
    records = [_finished(task, key) for task, key in zip(tasks, keys, strict=True)]
    missing = [number for number, record in enumerate(records) if not record]

    start = time.perf_counter()
    coded = encode([tasks[number] for number in missing], [images[number] for number in missing]) if missing else []
    seconds = (time.perf_counter() - start) / max(len(missing), 1)
    for number, payload in zip(missing, coded, strict=True):
        task = tasks[number]
        size = task.picture.size
        contents = Stream(size, payload, extras[number]).to_bytes(prior.fingerprint)
        with outputs.open(task.path) as file:
            file.write(contents)
        records[number] = {
            "version": RECORD_VERSION,
            "source": task.picture.name,
            "source_digest": task.picture.file and digest_of(task.picture.file),
            "size": size,
            "bytes": len(contents),
            "bpp": 8 * len(contents) / math.prod(size),
            "psnr": psnr(decode_file(task.path, [prior]), signals[number]),
            "encode_seconds": seconds,
            "key": keys[number],
            "sha256": hashlib.sha256(contents).hexdigest(),
        }
        write_json(_record_path(task.path), records[number], outputs.open)
        slurm.note_progress()
    return records


def _key(task: Task, image: np.ndarray, extras: bytes, prior: AnyPrior, settings: str) -> str:
    """A hash of all that a file is made from."""
    aim = task.payload if task.psnr is None and task.quality is None else (task.psnr, task.quality)
    described = f"{settings} {aim} {image.shape}".encode()
    return hashlib.sha256(described + prior.fingerprint + image.tobytes() + extras).hexdigest()


def _record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def planned_files(tasks: Iterable[Task], with_decoded: bool = False) -> dict[Path, Sources]:
    """Each task's file and its record, and perhaps its decoded picture, with what they are made from."""
    plan: dict[Path, Sources] = {}
    for task in tasks:
        files = [task.path, _record_path(task.path), *([task.decoded_path] if with_decoded else [])]
        plan |= dict.fromkeys(files, (task.picture.origin,))
    return plan


def _finished(task: Task, key: str) -> dict[str, Any]:
    """The record of a file that was made from the same pixels, prior and settings and is intact; else nothing."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(_record_path(task.path).read_bytes())
        is_intact = record["sha256"] == hashlib.sha256(task.path.read_bytes()).hexdigest()
        if (record["version"], record["key"]) == (RECORD_VERSION, key) and is_intact:
            return record
    return {}


def match_prior(path: Path, priors: Sequence[AnyPrior]) -> tuple[AnyPrior, Stream]:
    """Check a file, without decoding it, and find which prior it was coded with."""
    contents, stream = read_stream(path)
    return prior_of_stream(contents, stream, priors, str(path)), stream


def prior_of_stream(contents: bytes, stream: Stream, priors: Sequence[AnyPrior], name: str) -> AnyPrior:
    """The prior that makes a file's checksum right. `name` is for the message if there is none."""
    prior = next((prior for prior in priors if stream.to_bytes(prior.fingerprint) == contents), None)
    if prior is None:
        tried = ", ".join(dict.fromkeys(prior.fingerprint.hex()[:12] for prior in priors))
        raise InputError(
            f"{name} is damaged or cut short, or was coded with another prior than {tried}; --checkpoint names one"
        )
    is_of_its_kind = len(stream.size) == (reading_for(prior).axes or 2)
    least, _, most = prior.payloads(stream.size) if is_of_its_kind else (1, 0, 0)
    if is_of_its_kind and isinstance(prior, ContextPrior):
        least = prior.fewest_bytes(stream.size)
    if not least <= len(stream.payload) <= most:
        raise InputError(
            f"{name} claims {' x '.join(map(str, stream.size))} pixels, which no file of its size can hold"
        )
    return prior


@contextmanager
def _as_written(name: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"the checksum of {name} is right, but no encoder wrote it ({error})") from None


def kind_of(stream: Stream, name: object) -> Kind:
    """What a file holds."""
    with _as_written(name):
        return form_of(stream.extras)[0]


def decode_file(path: Path, priors: Sequence[AnyPrior]) -> Signal:
    """All that is in a file which was coded with one of the `priors`."""
    return decode_stream(*match_prior(path, priors), path)


def decode_stream(prior: AnyPrior, stream: Stream, name: object) -> Signal:
    """All that is in a file's contents."""
    with _as_written(name):
        return rebuilt(decode_planes(prior, stream, plane_type(stream.extras)), stream.extras)


def decode_planes(prior: AnyPrior, stream: Stream, dtype: DTypeLike = np.uint8) -> np.ndarray:
    """The payload's planes (channels, *size). Only a context prior can choose their type."""
    if isinstance(prior, LatentPrior):
        return latent_decoder.decode(prior, stream.size, stream.payload)
    if isinstance(prior, ContextPrior):
        return screenshots.decode(prior, stream.size, stream.payload, dtype)
    indices = unpack(stream.payload, prior.plan(stream.size, len(stream.payload)).bits)
    return decode(prior, stream.size, len(stream.payload), indices)
