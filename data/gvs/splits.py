"""Holding scenes out of training. Neighbouring frames of a video are alike, so they must not be parted at random."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from common.seeding import key
from data.gvs.scenes import Scene

T = TypeVar("T")
MOST_SPARE = 0.1  # of the training scenes, that may be given up to keep whole videos out


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count`, evenly through them."""
    return list(items) if len(items) <= count else [items[index * len(items) // count] for index in range(count)]


def place_of(scene: Scene, layout: str) -> tuple[str, int]:
    """The video that a scene is from, and its frame there. Other cameras and variants of one drive are that video."""
    parts = scene.name.split("/")
    if layout == "cityscapes":  # SPLIT/CITY/NAME
        return parts[1], 0
    numbered = re.fullmatch(r"(.*?)([0-9]+)[^0-9]*", scene.name, re.DOTALL)
    video, frame = (numbered[1], int(numbered[2])) if numbered else (scene.name, 0)
    if layout == "carla":  # SPLIT/TOWN/WEATHER/CAMERAS/FRAME
        video = "/".join(parts[:3])
    if layout == "vkitti":  # SCENE/VARIANT/FRAME
        video = parts[0]
    return video, frame


def last_tenth(scenes: list[Scene], layout: str) -> tuple[list[Scene], list[Scene]]:
    """(the rest, the end of the last video)."""
    in_time = sorted(scenes, key=lambda scene: place_of(scene, layout))
    last = {scene.name for scene in in_time[len(scenes) - len(scenes) // 10 :]}
    return _parted(scenes, last)


def hold_out_videos(scenes: list[Scene], count: int, layout: str) -> tuple[list[Scene], list[Scene]]:
    """(the rest, `count` scenes), from the shortest videos. Of a video that is too long to spare, only its end."""
    videos = defaultdict(list)
    for scene in scenes:
        video, frame = place_of(scene, layout)
        videos[video].append((frame, scene.name))

    held_out: set[str] = set()
    for video in sorted(videos, key=lambda video: (len(videos[video]), key("val", video))):
        missing = count - len(held_out)
        if missing <= 0:
            break
        frames = sorted(videos[video])
        can_spare = len(frames) <= max(missing, MOST_SPARE * len(scenes))
        first_frame, _ = frames[0 if can_spare else -missing]
        names = [name for frame, name in frames if frame >= first_frame]
        held_out.update(names if can_spare or len(names) < len(frames) else names[-missing:])
    rest, val = _parted(scenes, held_out)
    return rest, spread(val, count)


def hold_out_at_random(scenes: list[Scene], count: int) -> tuple[list[Scene], list[Scene]]:
    """(the rest, `count` scenes), of unrelated ones. A hash of their names picks them, alike for every --seed."""
    names = sorted((scene.name for scene in scenes), key=lambda name: key("val", name))
    return _parted(scenes, set(names[:count]))


def _parted(scenes: list[Scene], names: set[str]) -> tuple[list[Scene], list[Scene]]:
    return [scene for scene in scenes if scene.name not in names], [scene for scene in scenes if scene.name in names]
