"""What `calibrate` does before it fits: it finds the ROI in the frames, and names those that cannot be used."""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import InputError, counted, warn
from common.runtime.files import digest_of
from common.world import World
from data.holo.bench_folder import BenchFolder, read_capture
from data.inputs import readable
from models.holo.camera import Camera
from models.holo.optics import size_text
from models.holo.propagator import Propagator, unit_field
from models.holo.registration import Registration, cells_of, register, standardised, thumbnail

LEAST_CAPTURES = 24
SIGNS = (1, -1)  # -1 if the panel's phase runs the other way than --invert says
RANGES = (1, 0.6)  # in units of 2 pi. The patterns of a panel with far less than 2 pi look quite different.
LAGS = (0, 1, -1, 2, -2)  # patterns by which the camera may be behind
FOUND = 0.25  # the share of the ROI that must agree on one mapping
LEAST_COUNTS = 30  # steps of the camera from black to white
DIM_COUNTS = 100
MOST_CLIPPED = 0.05  # of the ROI, in the typical frame; one frame may have four times that
CHANCE = 0.35  # a correlation that a frame may have with some wrong pattern
LEAST_SKEW = 0.7  # speckle's intensity has 2, less under a camera's blur; with a gamma of 2.2 it has under 0.55
LEAST_REPEAT_DB = 24


@dataclass(frozen=True)
class Captures:
    """The frames that passed, and what the fit starts from."""

    files: dict[str, Path]  # by pattern
    frame_size: tuple[int, ...]
    checksum: str  # of the patterns and the frames
    mapping: Tensor
    sign: int
    black: float  # counts
    white: float
    repeat_db: float | None  # the two frames of the chart against each other


@dataclass(frozen=True)
class _Frame:
    size: tuple[int, ...]
    thumbnail: Tensor
    step: float  # between two of its values: 16 for 12 bits at the top of 16, and 0 for floats
    span: float  # from its darkest to its brightest, but for a few pixels
    is_mosaic: bool


@dataclass(frozen=True)
class _View:
    """A frame's ROI."""

    cells: Tensor
    black: float
    white: float
    usable: float  # the share of it that is in the frame, and not clipped
    skew: float


def checked_captures(folder: BenchFolder, skip_unreadable: bool, world: World) -> Captures:
    """Call on all ranks. With `skip_unreadable`, single bad frames are left out instead of stopping it."""
    channel = folder.setting.channel
    files = folder.find_captures()
    if not files:
        place = folder.path / "captures"
        raise InputError(f"all captures are missing: save the frame of each patterns/NAME.png as {place}/NAME.png")
    missing = dict.fromkeys(folder.patterns.keys() - files.keys(), "is missing")
    _leave_out(missing, "Capture each", files, skip_unreadable, world)
    glances = readable(list(files.values()), lambda file: _glance(read_capture(file, channel)), world, skip_unreadable)
    frames = {file.stem: frame for file, frame in glances}
    files = {name: files[name] for name in frames}

    frame_size = Counter(frame.size for frame in frames.values()).most_common(1)[0][0]
    odd = {name: f"is {size_text(one.size)}" for name, one in frames.items() if one.size != frame_size}
    _leave_out(odd, f"The others are {size_text(frame_size)}. Capture each again", files, skip_unreadable, world)
    _check_sensor([frames[name] for name in files], world)

    search = _Search(folder, list(files), torch.stack([frames[name].thumbnail for name in files]), frame_size, world)
    registration = search.find()
    camera = Camera(folder.setting.optics.roi, registration.mapping, black=0, white=1)
    if camera.magnification < 1 and world.is_main:
        warn(f"the camera has {camera.magnification:.2f} pixels to one of the SLM, and cannot see the finest detail")
    views = dict(
        zip(files, world.map_items(lambda name: _view(files[name], channel, camera), list(files)), strict=True)
    )

    _check_field_of_view(camera, frame_size, world)
    badly_exposed = _badly_exposed(views, _visible_share(camera, frame_size), world)
    _leave_out(badly_exposed, "Capture each again, with the others' exposure", files, skip_unreadable, world)
    views = {name: views[name] for name in files}
    sign = search.best_sign(views)
    if sign < 0 and world.is_main:
        warn("this panel's phase runs the other way than --invert says. The calibration allows for that.")
    out_of_step = _out_of_step(views, search.cells(sign), folder.patterns)
    _leave_out(out_of_step, f"{_WAIT} Capture each again", files, skip_unreadable, world)

    black = median(views[name].black for name in files if folder.patterns[name] != "chart")
    white = median(views[name].white for name in files)
    repeat_db = _repeat_db([files[name] for name in files if folder.patterns[name] == "chart"], channel, camera, black)
    _check_gamma([views[name].skew for name in files if folder.patterns[name] == "speckle"])
    digests = world.map_items(digest_of, [*map(folder.pattern_path, files), *files.values()])
    checksum = hashlib.sha256(str(digests).encode()).hexdigest()
    return Captures(files, frame_size, checksum, registration.mapping, sign, black, white, repeat_db)


_WAIT = "Wait 0.3 s after showing a pattern, and drop the frames in the camera's buffer."


def _leave_out(problems: Mapping[str, str], remedy: str, files: dict[str, Path], skip: bool, world: World) -> None:
    """Stop at these frames, or with `skip` take them out of the `files`."""
    named = [f"{name} {problems[name]}" for name in sorted(problems)]
    text = "; ".join(named[:8]) + (f"; and {len(named) - 8} more" if len(named) > 8 else "")
    if problems and not skip:
        raise InputError(f"of the captures, {text}. {remedy}, or pass --skip-unreadable to do without.")
    if problems and world.is_main:
        warn(f"left out {counted(len(named), 'capture')}: {text}")
    for name in problems:
        files.pop(name, None)
    if len(files) < LEAST_CAPTURES:
        raise InputError(f"only {counted(len(files), 'capture')} can be used, and {LEAST_CAPTURES} are needed")


# ----------------------------------------------------------------------------------------------------------------------
# Whole frames


def _glance(frame: Tensor) -> _Frame:
    values = frame[::3, ::3].flatten().numpy()
    is_whole = bool((values % 1 == 0).all()) and abs(values).max() < 2**31
    step = max(float(np.gcd.reduce(np.diff(np.unique(values)).astype(np.int64))), 1) if is_whole else 0.0
    low, high = np.quantile(values, [0.001, 0.999])

    # Behind a colour filter, one laser lights some of each 2 x 2 pixels far more than the others.
    quarters = [float(frame[row::2, column::2].mean()) - low for row in (0, 1) for column in (0, 1)]
    is_mosaic = high - low > LEAST_COUNTS * step and max(quarters) > 1.3 * min(quarters)
    return _Frame(tuple(frame.shape), thumbnail(frame), step, float(high - low), bool(is_mosaic))


def _check_sensor(frames: Sequence[_Frame], world: World) -> None:
    counts = median(frame.span / frame.step if frame.step else math.inf for frame in frames)
    problem = f"the captures are dark: they span only {counts:.0f} of the camera's steps"
    remedy = "Raise the exposure or the laser's power, until their brightest parts reach 60% of full scale"
    if counts < LEAST_COUNTS:
        is_flat = median(frame.span for frame in frames) == 0
        raise InputError(f"{'the captures are blank, so all dark or all clipped' if is_flat else problem}. {remedy}.")
    if counts < DIM_COUNTS and world.is_main:
        warn(f"{problem}, which costs accuracy. {remedy}.")
    if sum(frame.is_mosaic for frame in frames) > len(frames) / 2:
        raise InputError("the captures are a colour sensor's raw mosaic: demosaic them, with no gamma or white balance")


class _Search:
    """Compares the frames with what an ideal display would have shown."""

    def __init__(
        self, folder: BenchFolder, names: list[str], thumbnails: Tensor, frame_size: tuple[int, ...], world: World
    ) -> None:
        self.folder = folder
        self.names = names
        self.thumbnails = thumbnails
        self.frame_size = frame_size
        self.world = world
        self.propagator = Propagator(folder.setting.optics, world.device)
        self.cells = cache(self._cells)

    def _expected(self, name: str, gain: float) -> Tensor:
        phase = torch.tensor(self.folder.setting.phases)[self.folder.levels(name)].to(self.world.device)
        return cells_of(self.propagator(unit_field(gain * phase)).abs().square().cpu()[None])[0]

    def _cells(self, gain: float) -> dict[str, Tensor]:
        names = list(self.folder.patterns)
        return dict(zip(names, self.world.map_items(lambda name: self._expected(name, gain), names), strict=True))

    def find(self) -> Registration:
        """The mapping, whatever the panel's range and sign, and even if the camera lagged."""
        order = list(self.folder.patterns)
        for share, sign in product(RANGES, SIGNS):
            for lag in LAGS:
                shown = [order[(order.index(name) - lag) % len(order)] for name in self.names]
                cells = torch.stack([self.cells(share * sign)[name] for name in shown])
                registration = register(cells, self.thumbnails, self.frame_size)
                if registration and registration.agreement >= FOUND:
                    if lag:
                        which = f"{self.names[2]} shows pattern {shown[2]}, and so on"
                        raise InputError(f"the captures are out of step: {which}. {_WAIT}")
                    return registration
        raise InputError(
            "the patterns cannot be found in the captures. Check that the laser is on and the frames are not all dark"
            " or clipped, that each has its pattern's name, and that the SLM shows the files pixel for pixel. The"
            " chart, 000, should look like expected.png: if not, check --distance, --pitch and --wavelength."
        )

    def best_sign(self, views: Mapping[str, _View]) -> int:
        """The one that explains the frames better. The fit can find any range, but cannot pass through 0."""
        seen = standardised(torch.stack([view.cells.flatten() for view in views.values()]))

        def likeness(sign: int) -> float:
            return float((seen * standardised(torch.stack([self.cells(sign)[name].flatten() for name in views]))).sum())

        return max(SIGNS, key=likeness)


# ----------------------------------------------------------------------------------------------------------------------
# The ROI in each frame


@torch.no_grad()
def _view(file: Path, channel: str, camera: Camera) -> _View:
    (counts,), (usable,) = camera.rectified(read_capture(file, channel)[None])
    values = counts[usable > 0].numpy() if usable.any() else counts.numpy().ravel()
    black, white = np.quantile(values, [0.002, 0.999])
    skew = np.mean((values - values.mean()) ** 3) / max(values.std() ** 3, 1e-30)
    return _View(cells_of(counts[None])[0], float(black), float(white), float(usable.mean()), float(skew))


@torch.no_grad()
def _visible_share(camera: Camera, frame_size: tuple[int, ...]) -> float:
    places = camera.places((100, 100))
    return float(((places > 0) & (places < torch.tensor(frame_size)[:, None, None])).all(0).float().mean())


def _check_field_of_view(camera: Camera, frame_size: tuple[int, ...], world: World) -> None:
    visible = _visible_share(camera, frame_size)
    problem = f"the camera sees only {visible:.0%} of the ROI"
    if visible < 0.7:
        raise InputError(f"{problem}: move it, or make the patterns with a smaller --roi")
    if visible < 0.98 and world.is_main:
        warn(f"{problem}, so the rest will be less well calibrated")


def _badly_exposed(views: Mapping[str, _View], visible: float, world: World) -> dict[str, str]:
    clipped = {name: 1 - view.usable / visible for name, view in views.items()}
    typical = median(clipped.values())
    if typical > MOST_CLIPPED:
        raise InputError(
            f"the captures are clipped, typically in {typical:.0%} of the ROI. Lower the exposure, until their"
            " brightest parts reach 60% of full scale, and capture them again."
        )
    if typical > MOST_CLIPPED / 5 and world.is_main:
        warn(f"the captures are clipped in {typical:.0%} of the ROI, which is left out. A lower exposure is better.")
    usual_span = median(view.white - view.black for view in views.values())
    problems = {name: "is dark" for name, view in views.items() if view.white - view.black < 0.15 * usual_span}
    return problems | {
        name: f"is clipped in {share:.0%}" for name, share in clipped.items() if share > 4 * MOST_CLIPPED
    }


def _out_of_step(
    views: Mapping[str, _View], expected: Mapping[str, Tensor], kinds: Mapping[str, str]
) -> dict[str, str]:
    """The frames that show another pattern than their own, or two at once."""

    def details(pictures: list[Tensor]) -> Tensor:
        cells = torch.stack(pictures)
        cells = cells / cells.mean((1, 2), keepdim=True) - 1
        cells = cells - cells.median(0).values  # without what all share, such as the beam's shape
        cells = cells - F.avg_pool2d(cells, 5, 1, 2, count_include_pad=False)  # broad blobs may agree by chance
        return standardised(cells.flatten(1).T)

    order = list(expected)
    seen = details([view.cells - view.black for view in views.values()])
    likeness = seen.T @ details(list(expected.values()))
    rows = dict(zip(views, likeness.tolist(), strict=True))
    clouds = [name for name in views if kinds[name] == "clouds"]
    usual = median(rows[name][order.index(name)] for name in clouds)
    left_over = median(rows[name][order.index(name) - 1] for name in clouds) / usual
    if left_over > 0.1:
        raise InputError(
            f"the captures are out of step: each holds about {left_over:.0%} of the pattern before. {_WAIT}"
        )

    problems = {}
    names = list(views)
    for index, (name, row) in enumerate(rows.items()):
        own = row[order.index(name)]
        # The charts are the same, and so is speckle in cells this large.
        others = [other for other in order if other != name and (kinds[other] != kinds[name] or name in clouds)]
        likest = max(others, key=lambda other: row[order.index(other)])
        if index and seen[:, index] @ seen[:, index - 1] > 0.95:  # a poor panel may make nonsense of its pattern
            problems[name] = f"is out of step, and shows pattern {names[index - 1]} again"
        elif row[order.index(likest)] > max(0.5 * usual, CHANCE):
            problems[name] = f"is out of step, and {'also ' if own > CHANCE else ''}shows pattern {likest}"
    return problems


@torch.no_grad()
def _repeat_db(charts: Sequence[Path], channel: str, camera: Camera, black: float) -> float | None:
    """How well the bench repeats itself from the first pattern to the last. No prediction can be much better."""
    if len(charts) < 2:
        return None
    counts, usable = camera.rectified(torch.stack([read_capture(file, channel) for file in charts[:2]]))
    first, last = (F.avg_pool2d(counts, 2) - black).clamp(min=0).sqrt()
    last = last * (first.mean() / last.mean())
    errors = (first - last)[F.avg_pool2d(usable, 2).amin(0) == 1]
    decibels = -10 * math.log10(max(float(errors.square().mean() / first[::2, ::2].quantile(0.99) ** 2), 1e-10))
    if decibels < LEAST_REPEAT_DB:
        raise InputError(
            f"{charts[0].name} and {charts[1].name} show one pattern, and agree only to {decibels:.0f} dB. The camera"
            " or the optics moved in between, or the captures are too dark and noisy: capture them all again."
        )
    return decibels


def _check_gamma(skews: Sequence[float]) -> None:
    if skews and median(skews) < LEAST_SKEW:
        raise InputError(
            f"the captures look gamma-encoded: their speckle has a skewness of {median(skews):.1f}, where a linear"
            " camera's has 1 to 2. Set the camera's gamma to 1, turn off its sRGB curve and its noise filters, and"
            " capture them again."
        )
