"""The networks that turn a target amplitude into an SLM's phase, and their output activations."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import InputError
from common.pixels import ceil_div
from models.holo.carrier import CARRIER, PlainUNet
from models.holo.ccnn import ComplexUNet
from models.holo.classical import checkerboard
from models.holo.dprc import DPRC
from models.holo.nhvc import NHVC
from models.holo.optics import centred, size_text
from models.holo.propagator import Propagator, unit_field
from models.holo.unet import UNet
from models.holo.unrolled import Unrolled

DEFAULTS = {  # width, depth, activation
    "holonet": (16, 4, "tanh"),
    "dprc": (16, 4, "tanh"),
    "nhvc": (16, 4, "tanh"),
    "unet": (32, 10, "tanh"),
    "ccnn": (4, 4, "identity"),
    "residual": (8, 2, "identity"),
    "carrier": (16, 3, "identity"),
    "unrolled": (8, 3, "identity"),  # its depth is its number of stages
}


@dataclass(frozen=True)
class Activation:
    """A network's output to radians."""

    name: str = "identity"
    alpha: float = 0.1
    beta: float = 0.318

    def __call__(self, x: Tensor) -> Tensor:
        if self.name == "tanh":  # the field's name for it
            return F.hardtanh(x, -math.pi, math.pi)
        if self.name == "flexmu":  # wraps instead of clipping, so the gradient never dies
            alpha = max(self.alpha, 0.1)
            sawtooth = (self.beta * x + 1) % 2 - 1
            return math.pi / math.atanh(alpha) * (alpha * sawtooth).atanh()
        return x


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a generator. A checkpoint holds it."""

    model: str
    width: int  # of the first level; dprc's second network has 4 times as many channels and nhvc's 8 times
    depth: int
    act_init: Activation = Activation()
    act_last: Activation = Activation()

    @classmethod
    def default(cls, model: str, slm: tuple[int, ...], width: int | None = None, depth: int | None = None) -> Self:
        """The model at its usual size and with its usual activations, unless `width` or `depth` is given."""
        usual_width, usual_depth, activation = DEFAULTS[model]
        deepest = min(slm).bit_length()
        if depth and depth > deepest and model != "unrolled":
            raise InputError(f"--depth can be at most {deepest} on an SLM of {size_text(slm)}")
        if model == "unet":  # its ten levels suit 1024 x 2048; elsewhere, as many as need little padding
            most_pixels = 1.25 * math.prod(slm)
            fitting = [levels for levels in range(1, 11) if math.prod(_rounded_up(slm, 2**levels)) <= most_pixels]
            usual_depth = max(fitting, default=1)
        return cls(model, width or usual_width, depth or usual_depth, Activation(activation), Activation(activation))

    def settings(self) -> dict[str, Any]:
        """This architecture as flat settings, named like the script's flags."""
        settings = {"model": self.model, "width": self.width, "depth": self.depth}
        for name, activation in (("act_init", self.act_init), ("act_last", self.act_last)):
            settings |= {name: activation.name, f"{name}_alpha": activation.alpha, f"{name}_beta": activation.beta}
        return settings


def make_network(arch: Architecture) -> nn.Module:
    """The network that --model names, untrained."""
    return Unrolled(arch) if arch.model == "unrolled" else Generator(arch)


class Generator(nn.Module):
    """A target amplitude to an SLM's phase, by two networks. No weight depends on the sizes of the optics.

    `first` chooses the phase that the target should have. That field is propagated back to the SLM, and `second` turns
    it into phase alone. The unet model has no `first`, and does all in one stage.
    """

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.first, self.second = _networks(arch.model, arch.width, arch.depth)

    def forward(self, target: Tensor, propagator: Propagator) -> Tensor:
        """(B, 1, *roi) to radians (B, 1, *slm). Under autocast only the networks leave float32."""
        if self.first is None:
            return self.arch.act_last(_run(self.second, centred(target, propagator.slm)))
        target_phase = self.arch.act_init(_run(self.first, *self._first_inputs(target)))
        field = propagator.back(target * unit_field(target_phase))  # (B, 1, *slm), complex
        return self.arch.act_last(self._phase_only(field))

    def _first_inputs(self, target: Tensor) -> list[Tensor]:
        if self.arch.model == "ccnn":
            return [target, torch.zeros_like(target)]  # as a complex field
        if self.arch.model == "carrier":
            return [2 * target - 1]
        return [target]

    def _phase_only(self, field: Tensor) -> Tensor:
        """The phase that stands in for a complex field."""
        if self.arch.model == "ccnn":
            return _run(self.second, field.real, field.imag)
        if self.arch.model not in ("residual", "carrier"):
            return _run(self.second, field.abs(), field.angle())

        # These two are told how double phase would split each pixel, and learn a correction.
        signs = checkerboard(field).expand(field.shape)
        split = signs * (field.abs() / 1.1).clamp(max=0.999).acos()  # acos is infinitely steep at 1
        correction = _run(self.second, field.real, field.imag, split, signs)
        if self.arch.model == "residual":
            return field.angle() + split + correction
        return (field + torch.complex(correction[:, :1], correction[:, 1:] + CARRIER * signs)).angle()


def _networks(model: str, width: int, depth: int) -> tuple[nn.Module | None, nn.Module]:
    """A generator's first and second network."""
    if model == "unet":
        return None, UNet(1, width, depth, widest=1024)
    if model == "ccnn":
        return ComplexUNet(width, depth, start_flat=True), ComplexUNet(width, max(depth - 1, 1))
    if model == "carrier":
        return PlainUNet(1, 1, width, depth), PlainUNet(4, 2, width, depth)
    if model == "residual":
        first = UNet(1, width, depth, reflect=False)
        second = UNet(4, width, depth, reflect=False)
        for net in (first, second):  # with last layers of 0, training starts from double phase
            for parameter in list(net.children())[-1].parameters():
                nn.init.zeros_(parameter)
        return first, second
    if model == "dprc":
        return UNet(1, width, depth), DPRC(4 * width)
    if model == "nhvc":
        return UNet(1, width, depth, reflect=False), NHVC(8 * width)
    return UNet(1, width, depth), UNet(2, width, depth)


def _run(net: nn.Module, *planes: Tensor) -> Tensor:
    """`net` on planes of any size: they are padded to what its strides need, and its output is cropped back."""
    x = torch.cat(planes, dim=1)
    rows, columns = x.shape[-2:]
    padded = _rounded_up((max(rows, 16), max(columns, 16)), net.multiple)  # type: ignore[arg-type]
    x = F.pad(x, (0, padded[1] - columns, 0, padded[0] - rows)).contiguous(memory_format=torch.channels_last)
    return net(x)[..., :rows, :columns].float()


def _rounded_up(size: tuple[int, ...], multiple: int) -> tuple[int, ...]:
    return tuple(ceil_div(side, multiple) * multiple for side in size)
