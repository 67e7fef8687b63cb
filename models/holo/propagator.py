"""`optics.propagate` followed by the crop to the ROI: the same operator, without the work that the crop throws away."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.fft import fft, ifft

from models.holo.optics import Optics, transfer_function

BLOCK_VALUES = 2**17  # 1 MiB of complex64, which stays in a core's cache through FFT, product and inverse


class Propagator:
    """Calling it takes a field from the SLM to the ROI; `back` is its exact adjoint. Both are differentiable."""

    distances: Sequence[float] = ()  # in cm, for one that has several planes in focus

    def __init__(self, optics: Optics, device: torch.device | str = "cpu", transfer: Tensor | None = None) -> None:
        """`transfer` takes the place of the optics' own `transfer_function`."""
        self.optics = optics
        self.slm = optics.slm
        self.roi = optics.roi
        self.kernel = _roi_kernel(optics, transfer).to(device)
        self.adjoint = self.kernel.conj_physical()

    def __call__(self, field: Tensor) -> Tensor:
        """(..., *slm) to (..., *roi), complex64."""
        return _Convolve.apply(field.to(torch.complex64), self.kernel, self.adjoint, self.roi)

    def back(self, field: Tensor) -> Tensor:
        """(..., *roi), dark all around, to (..., *slm)."""
        return _Convolve.apply(field.to(torch.complex64), self.adjoint, self.kernel, self.slm)


def unit_field(phase: Tensor) -> Tensor:
    """exp(i phase). Several times faster on a CPU than torch.polar, which is not vectorised."""
    return torch.complex(phase.cos(), phase.sin())


def _roi_kernel(optics: Optics, transfer: Tensor | None) -> Tensor:
    """The transposed spectrum of those taps of the impulse response that join an SLM pixel to an ROI pixel.

    An axis has N + R - 1 of them, so a shorter FFT than 2N will do. Sampling H on that grid would be another operator.
    """
    response = torch.fft.ifft2(transfer_function(optics) if transfer is None else transfer)
    for axis, (side, inner, margin) in enumerate(zip(optics.slm, optics.roi, optics.margins, strict=True)):
        length = smooth_size(side + inner - 1) if optics.padding else side
        lags = torch.arange(length)  # ROI index minus SLM index, with the negative ones wrapped to the end
        lags[inner:] -= length
        response = response.index_select(axis, (lags + margin) % response.shape[axis])
    return torch.fft.fft2(response.T, norm="forward").contiguous()  # with the inverse transform's 1 / size folded in


def smooth_size(least: int) -> int:
    """The next size with no prime factor above 5."""
    return next(size for size in count(least) if (2 * 3 * 5) ** 32 % size == 0)


class _Convolve(torch.autograd.Function):
    """A linear map's backward is its adjoint, so no activation is kept."""

    @staticmethod
    def forward(ctx: Any, field: Tensor, kernel: Tensor, adjoint: Tensor, size: tuple[int, ...]) -> Tensor:
        ctx.save_for_backward(adjoint, kernel)
        ctx.size = tuple(field.shape[-2:])
        return _convolve(field, kernel, size)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Convolve.apply(gradient, *ctx.saved_tensors, ctx.size), None, None, None


def _convolve(field: Tensor, kernel: Tensor, size: tuple[int, ...]) -> Tensor:
    """One axis at a time, so that rows which are all padding, or which are cropped, are never transformed."""
    length_x, length_y = kernel.shape
    if field.device.type == "cpu" and kernel.numel() > 4 * BLOCK_VALUES:
        images = [_convolve_in_blocks(image, kernel, size) for image in field.reshape(-1, *field.shape[-2:])]
        return torch.stack(images).view(*field.shape[:-2], *size)
    spectrum = fft(fft(field, length_x).mT, length_y) * kernel  # (..., length_x, length_y)
    rows = ifft(spectrum, norm="forward")[..., : size[0]].mT
    return ifft(rows, norm="forward")[..., : size[1]].contiguous()


def _convolve_in_blocks(image: Tensor, kernel: Tensor, size: tuple[int, ...]) -> Tensor:
    """The same for one large image on a CPU, where the time otherwise goes to memory traffic."""
    length_x, length_y = kernel.shape
    step = max(BLOCK_VALUES // max(kernel.shape), 8)
    columns = image.new_empty(length_x, max(len(image), size[0]))  # the spectrum along x, transposed
    for start in range(0, len(image), step):
        block = fft(image[start : start + step], length_x)
        columns[:, start : start + len(block)] = block.T
    for start in range(0, length_x, step):
        part = slice(start, start + step)
        block = fft(columns[part, : len(image)], length_y).mul_(kernel[part])
        columns[part, : size[0]] = ifft(block, norm="forward")[:, : size[0]]
    result = image.new_empty(size)
    for start in range(0, size[0], step):
        part = slice(start, min(start + step, size[0]))
        result[part] = ifft(columns[:, part].T.contiguous(), norm="forward")[:, : size[1]]
    return result
