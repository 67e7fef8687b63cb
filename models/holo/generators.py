"""The networks that turn a target amplitude into an SLM's phase, and their output activations."""

import math
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import InputError
from models.holo.carrier import CARRIER, PlainUNet
from models.holo.ccnn import ComplexUNet
from models.holo.classical import checkerboard
from models.holo.dprc import DPRC
from models.holo.nhvc import NHVC
from models.holo.optics import centred, size_text
from models.holo.propagator import Propagator, unit_field
from models.holo.unet import UNet

# fmt: off
DEFAULTS = {  # width, depth, activation
    "holonet": (16, 4, "tanh"), "dprc": (16, 4, "tanh"), "nhvc": (16, 4, "tanh"), "unet": (32, 10, "tanh"),
    "ccnn": (4, 4, "identity"), "residual": (8, 2, "identity"), "carrier": (16, 3, "identity"),
}
# fmt: on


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
            alpha, sawtooth = max(self.alpha, 0.1), (self.beta * x + 1) % 2 - 1
            return math.pi / math.atanh(alpha) * (alpha * sawtooth).atanh()
        return x


@dataclass(frozen=True)
class Architecture:
    model: str
    width: int  # of the first level; dprc's second network has 4 times as many channels and nhvc's 8 times
    depth: int
    act_init: Activation = Activation()
    act_last: Activation = Activation()

    @classmethod
    def default(cls, model: str, slm: tuple[int, ...], width: int | None = None, depth: int | None = None) -> Self:
        usual_width, usual_depth, activation = DEFAULTS[model]
        deepest = min(slm).bit_length()
        if depth and depth > deepest:
            raise InputError(f"--depth can be at most {deepest} on an SLM of {size_text(slm)}")
        if model == "unet":  # its ten levels suit 1024 x 2048; elsewhere, as many as need little padding
            fitting = [
                levels for levels in range(1, 11) if math.prod(_rounded_up(slm, 2**levels)) <= 1.25 * math.prod(slm)
            ]
            usual_depth = max(fitting, default=1)
        return cls(model, width or usual_width, depth or usual_depth, Activation(activation), Activation(activation))


class Generator(nn.Module):
    """`first` chooses the phase that the target should have. That field is propagated back to the SLM, and `second`
    turns it into phase alone. The unet does all in one stage. No weight depends on the sizes of the optics."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch, model, width, depth = arch, arch.model, arch.width, arch.depth
        self.first: nn.Module | None = None
        self.second: nn.Module
        if model == "unet":
            self.second = UNet(1, width, depth, widest=1024)
        elif model == "ccnn":
            self.first, self.second = ComplexUNet(width, depth, start_flat=True), ComplexUNet(width, max(depth - 1, 1))
        elif model == "carrier":
            self.first, self.second = PlainUNet(1, 1, width, depth), PlainUNet(4, 2, width, depth)
        elif model == "residual":
            self.first, self.second = (UNet(inputs, width, depth, reflect=False) for inputs in (1, 4))
            for net in (self.first, self.second):  # so training starts from double phase
                for parameter in list(net.children())[-1].parameters():
                    nn.init.zeros_(parameter)
        else:
            self.first = UNet(1, width, depth, reflect=model != "nhvc")
            self.second = (
                DPRC(4 * width) if model == "dprc" else NHVC(8 * width) if model == "nhvc" else UNet(2, width, depth)
            )

    def forward(self, target: Tensor, propagator: Propagator) -> Tensor:
        """(B, 1, *roi) to radians (B, 1, *slm). Under autocast only the networks leave float32."""
        arch = self.arch
        if self.first is None:
            return arch.act_last(_run(self.second, centred(target, propagator.slm)))
        planes = [target, torch.zeros_like(target)] if arch.model == "ccnn" else [target]
        planes = [2 * target - 1] if arch.model == "carrier" else planes
        field = propagator.back(target * unit_field(arch.act_init(_run(self.first, *planes))))  # (B, 1, *slm)
        if arch.model == "ccnn":
            return arch.act_last(_run(self.second, field.real, field.imag))
        if arch.model not in ("residual", "carrier"):
            return arch.act_last(_run(self.second, field.abs(), field.angle()))
        signs = checkerboard(field).expand(field.shape)
        split = signs * (field.abs() / 1.1).clamp(max=0.999).acos()  # acos is infinitely steep at 1
        correction = _run(self.second, field.real, field.imag, split, signs)
        if arch.model == "residual":
            return arch.act_last(field.angle() + split + correction)
        return arch.act_last((field + torch.complex(correction[:, :1], correction[:, 1:] + CARRIER * signs)).angle())


def _run(net: nn.Module, *planes: Tensor) -> Tensor:
    """`net` on planes of any size: they are padded to what its strides need, and its output is cropped back."""
    x, (rows, columns) = torch.cat(planes, dim=1), planes[0].shape[-2:]
    padded = _rounded_up((max(rows, 16), max(columns, 16)), net.multiple)  # type: ignore[arg-type]
    x = F.pad(x, (0, padded[1] - columns, 0, padded[0] - rows)).contiguous(memory_format=torch.channels_last)
    return net(x)[..., :rows, :columns].float()


def _rounded_up(size: tuple[int, ...], multiple: int) -> tuple[int, ...]:
    return tuple(-(-side // multiple) * multiple for side in size)
