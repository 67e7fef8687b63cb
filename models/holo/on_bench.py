"""Making holograms through a fitted bench."""

from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from models.holo.bench import Bench, FineOptics
from models.holo.bounded import Downhill
from models.holo.layers import Layers
from models.holo.propagator import Propagator
from models.holo.scores import fitted_scale

DIMMEST = 0.5  # of the beam's mean intensity; pixels in less light take no longer steps


class BenchPropagator(Propagator):
    """A fitted bench, for making holograms. `intensity` is the whole model.

    Calling it and `back` are its linear part alone: the beam, the aberration and the distance. Networks and the
    classical methods use those.
    """

    def __init__(self, bench: Bench, plain: Propagator, planes: Tensor | None = None) -> None:
        """`plain` is the ideal display's. If it is `Layers`, `planes` are those that it was made with."""
        self.bench = bench
        self.plain = plain
        self.optics = plain.optics
        self.slm = plain.slm
        self.roi = plain.roi
        self.distances = plain.distances
        self.phases = bench.response()
        self.light = bench.light()
        self.source = self.light.source.view(self.slm[0], 2, self.slm[1], 2).mean((1, 3))
        self.planes = planes
        # A loss curves in step with the light on a pixel, so a bright one must take a shorter step.
        self.stiffness = (self.source.abs().square() * self.light.depth.max() ** 2).clamp(min=DIMMEST)

    @cached_property
    def fine(self) -> Propagator:
        """From the fine SLM to the fine ROI. It takes 440 MiB for a plane at 1080p, so it is made when first needed."""
        optics = FineOptics.of(self.optics)
        if self.planes is None:
            return self.bench.fine_propagator(optics, self.source.device)
        planes = self.planes.repeat_interleave(2, 0).repeat_interleave(2, 1)
        return Layers(optics, self.distances, planes, self.bench.fine_propagator)

    def __call__(self, field: Tensor) -> Tensor:
        """(..., *slm) to (..., *roi)."""
        return self.plain(field * self.source)

    def back(self, field: Tensor) -> Tensor:
        """(..., *roi) to (..., *slm)."""
        return self.plain.back(field) * self.source.conj()

    def intensity(self, phase: Tensor) -> Tensor:
        """Radians (B, *slm) to (B, *fine roi). The phase is clipped to the panel's range, not wrapped."""
        arrived = self.fine(self.light.leaving(phase.clamp(*self.phases.aminmax())))
        return arrived.real.square() + arrived.imag.square()

    def amplitude(self, phase: Tensor) -> Tensor:
        """Radians (..., *slm) to the picture's amplitude (..., *roi)."""
        return _on_pixels(self.intensity(phase.reshape(-1, *self.slm))).view(*phase.shape[:-2], *self.roi)


def downhill_on_bench(
    target: Tensor, bench: BenchPropagator, surprise: Callable[[Tensor, Tensor], Tensor] | None = None
) -> Downhill:
    """For the loss of descent.py, and frames (T, *slm) that are shown in turn.

    `surprise(phase, intensity)` is what a camera sees beyond the model's intensity (T, *fine roi). The loss then has
    the camera's value and the model's gradient, as in the paper's camera-in-the-loop.
    """

    @torch.enable_grad()
    def downhill(phase: Tensor, _step: int) -> Tensor:
        is_training = phase.requires_grad  # an unrolled network learns through this gradient
        phase = phase if is_training else phase.detach().requires_grad_()
        intensity = bench.intensity(phase)
        amplitude = _on_pixels(intensity.mean(0))
        seen = amplitude
        if surprise is not None:
            seen = _on_pixels((intensity + surprise(phase.detach(), intensity.detach())).mean(0))
        wanted = target / fitted_scale(seen.detach(), target) - seen
        (gradient,) = torch.autograd.grad(amplitude, phase, wanted, create_graph=is_training)
        return len(phase) * gradient / bench.stiffness

    return downhill


def downhill_to_smooth_field(target: Tensor, bench: BenchPropagator) -> Downhill:
    """To start with: the picture must also have the smooth phase that a blank panel gives it.

    A loss on the amplitude alone can leave vortices in that phase, which are dark points that no descent removes.
    """
    blank = bench.fine(bench.light.source).sgn()
    amplitude = F.interpolate(target[None, None], scale_factor=2, mode="bicubic")[0, 0]
    wanted = blank * amplitude / target[::3, ::3].quantile(0.99).clamp(min=1e-3)

    @torch.enable_grad()
    def downhill(phase: Tensor, _step: int) -> Tensor:
        phase = phase.detach().requires_grad_()
        arrived = bench.fine(bench.light.leaving(phase))
        missing = (wanted - arrived.detach()) / 4  # a pixel has four samples
        return torch.autograd.grad(arrived, phase, missing)[0] / bench.stiffness

    return downhill


def _on_pixels(intensity: Tensor) -> Tensor:
    """(..., *fine roi) to the root of the light that falls on each pixel of the picture: (..., *roi)."""
    pixels = F.avg_pool2d(intensity.reshape(-1, *intensity.shape[-2:]), 2)
    return pixels.clamp(min=1e-12).sqrt().view(*intensity.shape[:-2], *pixels.shape[1:])
