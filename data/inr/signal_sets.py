"""The sounds or arrays that a prior trains on, and those that it holds out."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from common.errors import InputError
from common.seeding import generator, shuffled
from common.world import World
from data.inputs import find_inputs, unique_stems
from data.inr.pictures import Picture, Tiles, natural_order, pictures_of
from data.inr.signal_files import Reading, sound_of
from data.inr.signals import Signal, in_grey_levels
from data.made_up.speech import RATE, made_up_speech

MADE_UP = {"train": 200, "val": 4}  # utterances

Sources = dict[Path | str, Callable[[], Signal]]  # by a file or a made-up name: what reads it


def split_signals(path: Path | None, axes: int, held_out: int) -> tuple[Sources, Sources]:
    """For training and for validation, which gets a fifth of the files at most. With no path, made-up speech."""
    if path is None:
        if axes != 1:
            raise InputError("there is no data: give --data-dir, a folder of .npy arrays")
        train, val = ([f"made-up-{split}-{i}" for i in range(count)] for split, count in MADE_UP.items())
        return {name: partial(_made_up, name) for name in train}, {name: partial(_made_up, name) for name in val}

    reading = Reading(axes, channels=1)
    files = _files(path, reading)
    files = [files[number] for number in shuffled(len(files), "hold-out").tolist()]
    kept = max(min(held_out, len(files) // 5), 1)

    def readers(some: list[Path]) -> Sources:
        return {file: partial(reading.signal_of, file) for file in some}

    return readers(files[kept:] or files), readers(files[:kept])


def signals_to_score(
    path: Path | None, count: int | None, reading: Reading, world: World, held_out: int | None, skip_unreadable: bool
) -> list[Picture]:
    """The first `count` of a folder's files; or with `held_out`, as training had it, of those that it did not see."""
    assert reading.axes
    if path is None:
        _, made_up = split_signals(None, reading.axes, 0)
        return [Picture.of(str(name), name, read(), read, 1) for name, read in made_up.items()][:count]
    files = _files(path, reading)
    if held_out and len(files) == 1:
        raise InputError(f"the prior was trained on the only file in {path}: give --data-dir, with other files")
    if held_out:
        _, unseen = split_signals(path, reading.axes, held_out)
        files = [file for file in files if file in unseen]
    named = list(zip(files, unique_stems(file.stem for file in files), strict=True))
    return pictures_of(named[:count], reading, world, skip_unreadable)


def _files(path: Path, reading: Reading) -> list[Path]:
    kinds = "sounds or .npy arrays" if reading.axes == 1 else ".npy arrays"
    return natural_order(find_inputs([path], reading.files_in, kinds))


def _made_up(name: str) -> Signal:
    return sound_of(made_up_speech(name)[None], RATE)


def load_signal_tiles(path: Path | None, tile: tuple[int, ...], count: int, val_count: int) -> Tiles:
    """Random tiles, as float32 from 0 to 255. A sound's channels are coded one by one, and an array's together."""
    train, val = split_signals(path, len(tile), val_count)
    first = next(iter(train.values()))()
    channels = 1 if first.kind == "sound" else len(first.samples)

    def cut(sources: Sources, total: int) -> torch.Tensor:
        tiles = np.empty((total, channels, *tile), np.float32)
        for place, (name, read) in enumerate(list(sources.items())[:total]):
            signal = read()
            if channels not in (1, len(signal.samples)):
                raise InputError(f"{name} has {len(signal.samples)} channels, and others have {channels}")
            planes = signal.planes(channels)
            missing = np.maximum(np.subtract(tile, planes.shape[1:]), 0)
            planes = np.pad(planes, [(0, 0), *((0, more) for more in missing)], "edge")
            for item in range(place, total, len(sources)):
                shares = torch.rand(len(tile), generator=generator("tile", item), dtype=torch.float64).numpy()
                starts = (shares * (np.subtract(planes.shape[1:], tile) + 1)).astype(int)
                tiles[item] = in_grey_levels(planes[:, *map(slice, starts, starts + tile)])
        return torch.from_numpy(tiles)

    return Tiles(
        str(path or "made-up speech"), cut(train, count), cut(val, val_count), min(count, len(train)), "signals"
    )
