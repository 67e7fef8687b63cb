"""The Bjontegaard delta rate: how much larger one codec's files are than another's, at equal PSNR."""

import math
from collections.abc import Iterable
from typing import Any

from scipy.interpolate import PchipInterpolator

Curve = Iterable[tuple[float, float]]  # (rate, PSNR), in any order


def bd_rate(test: Curve, anchor: Curve) -> float | None:
    """In per cent, over the PSNRs that both curves span; below 0 if `test` is better. None if they share none."""
    ours = _log_rate(test)
    theirs = _log_rate(anchor)
    if ours is None or theirs is None:
        return None
    low = max(ours.x[0], theirs.x[0])
    high = min(ours.x[-1], theirs.x[-1])
    if high <= low:
        return None
    mean_difference = (ours.integrate(low, high) - theirs.integrate(low, high)) / (high - low)
    return 100 * math.expm1(mean_difference)


def _log_rate(curve: Curve) -> Any:
    """ln(rate) as a function of PSNR, without the points that a smaller file matches. None if under two are left."""
    useful: list[tuple[float, float]] = []
    for rate, psnr in sorted(curve):
        if not useful or psnr > useful[-1][0]:
            useful.append((psnr, math.log(rate)))
    return PchipInterpolator(*zip(*useful, strict=True)) if len(useful) > 1 else None
