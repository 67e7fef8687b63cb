"""The camera in the loop: a hologram is shown, and refined by what the camera sees of it (Peng et al. 2020, eq. 3)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.errors import InputError, warn_once
from data.holo.bench_folder import as_frame
from models.holo.bounded import FEW_LEVELS, descend_within, settle_on
from models.holo.camera import exposed_like
from models.holo.on_bench import BenchPropagator, downhill_on_bench
from models.holo.optics import centred, size_text
from pipelines.holo.bench.calibration import Calibration

Capture = Callable[[np.ndarray], Any]  # shows uint8 greys (rows, columns), and returns the camera's frame

CAPTURES = 40
MOMENTUM = 0.7
LANDING = 0.6  # the shrinking steps average the camera's noise
MOST_UNSEEN = 0.05  # of the ROI


@torch.no_grad()
def refined(
    phase: Tensor,
    levels: Tensor,
    target: Tensor,
    calibration: Calibration,
    bench: BenchPropagator,
    capture: Capture,
    captures: int,
    panel: tuple[int, ...] | None,
) -> Tensor:
    """The `phase` (*slm), on the `levels` (L,), after so many `captures`. `panel` is the size to show it at."""
    camera = calibration.rig.camera

    def surprise(shown: Tensor, intensity: Tensor) -> Tensor:
        grey = calibration.greys_of(shown[0])
        frame = capture((centred(grey, panel) if panel else grey).numpy())
        measured, usable = camera.rectified(_checked(frame, calibration)[None].to(shown.device))
        if usable.mean() < 1 - MOST_UNSEEN:
            warn_once("clipped", "parts of the picture are clipped or out of view: lower the camera's exposure")
        predicted = camera.blurred(intensity)
        return usable * (exposed_like(predicted, measured, usable) - predicted)  # elsewhere the model has the word

    downhill = downhill_on_bench(target, bench, surprise)
    if len(levels) <= FEW_LEVELS:
        return settle_on(levels, phase[None], downhill, captures)[0]
    frames = descend_within(levels, phase[None], downhill, captures, MOMENTUM, LANDING)
    return settle_on(levels, frames, downhill, steps=0)[0]


def _checked(values: Any, calibration: Calibration) -> Tensor:
    frame = as_frame(values, calibration.setting.channel, "what `capture` returned")
    if frame.shape != calibration.frame_size:
        sizes = f"{size_text(frame.shape)}, and the calibration's were {size_text(calibration.frame_size)}"
        raise InputError(f"`capture` returned a frame of {sizes}: return it as it was saved then")
    black, white = calibration.rig.camera.counts.tolist()
    darkest, brightest = np.quantile(frame[::3, ::3].numpy(), [0.01, 0.999])
    if darkest < black - 0.02 * (white - black) or brightest < black + 0.05 * (white - black):
        raise InputError(
            f"`capture` returned counts from {darkest:.4g} to {brightest:.4g}, and the calibration's went from"
            f" {black:.4g} to {white:.4g}. Check that the laser is on, and give the frame in the same units."
        )
    return frame
