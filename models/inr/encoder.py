"""Encoding: fit posteriors until each block costs its bits, then code block after block while the rest adapt."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.seeding import generator
from models.inr.blocks import GROUP, Plan
from models.inr.candidates import log_arrival_times
from models.inr.network import as_images, on_grid, sample_grid
from models.inr.posteriors import Posteriors
from models.inr.prior import Prior
from models.inr.sharing import Rows

# Pixels in one pass of a deep network: what fits a core's cache, or a GPU's memory.
CPU_PIXELS = 2**13
GPU_PIXELS = 2**21


@dataclass(frozen=True)
class Effort:
    """How hard the encoder tries. Its repr is stored beside each file, to tell whether that must be made again."""

    fit_steps: int = 1000
    refine_steps: int = 15  # after each block
    lr: float = 0.25
    adjust_every: int = 5
    adjust_most: float = 1.05  # the factor on a block's beta
    slack: float = 0.0  # bits by which a block may miss its budget before its beta moves
    a_star: bool = False
    seed: int = 0


@dataclass(frozen=True)
class Job:
    """One group of one image's patches."""

    plan: Plan
    group: np.ndarray
    pixels: np.ndarray  # (patches, channels, *patch), from 0 to 255
    inside: np.ndarray  # (patches, axes): how much of each lies in the image


def jobs_of(prior: Prior, image: np.ndarray, payload: int) -> Iterator[Job]:
    """The jobs of a signal (channels, *size) from 0 to 255, which is to take `payload` bytes."""
    patching = prior.patching(image.shape[1:])
    plan = prior.plan(image.shape[1:], payload)
    image = image.transpose(0, 2, 1) if prior.is_transposed(image.shape[1:]) else image
    return (Job(plan, group, *patching.cut(image, group)) for group in plan.groups)


def adjusted(log_beta: Tensor, cost: Tensor, budget: Tensor, effort: Effort) -> Tensor:
    """A block that costs more bits than its budget gets a higher beta."""
    most = math.log(effort.adjust_most)
    change = (0.3 * (cost.clamp(min=1e-6) / budget.clamp(min=1e-6)).log()).clamp(-most, most)
    return log_beta + change * ((cost - budget).abs() > effort.slack)


class Fitting:
    """Jobs with one patch size and one number of blocks, fitted as one batch. They share only their random draws."""

    def __init__(
        self,
        prior: Prior,
        jobs: Sequence[Job],
        effort: Effort,
        device: torch.device,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
        draw: Callable[..., Tensor] | None = None,
    ) -> None:
        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device)

        self.prior = prior
        self.effort = effort
        self.autocast = autocast
        self.draw = draw or prior.renderer(device)
        self.rows = Rows([(job.plan, job.group) for job in jobs], device)
        pixels = tensor(np.concatenate([job.pixels for job in jobs]))
        patches, _, *size = pixels.shape
        self.pixels = as_images(pixels)
        self.size = tuple(self.pixels.shape[2:])
        self.features = prior.arch.grid_features(size, device)

        # A patch at the image's edge counts only its pixels inside.
        inside = np.concatenate([job.inside for job in jobs])
        self.mask = None
        if (inside < size).any():
            mask = torch.zeros(patches, 1, *size)
            for of_patch, sides in zip(mask, inside, strict=True):
                of_patch[:, *map(slice, sides)] = 1
            self.mask = as_images(mask).to(device)

        self.open = tensor(self.rows.plan.coded)  # the weights that are not coded yet
        self.centre = tensor(prior.centre)[self.open]
        self.scale = tensor(prior.scale)[self.open]
        self.weights = tensor(prior.centre).repeat(patches, 1)
        self.q = Posteriors.start(patches, tensor(prior.log_std)[self.open])
        self.log_beta = torch.full(self.rows.bits.shape, math.log(prior.beta), device=device)
        self.beta = self.rows.spread(self.log_beta.exp(), len(self.open))
        self.rng = generator(effort.seed, "fitting")

    def fit(self, tick: Callable[[], Any] = lambda: None) -> None:
        """Fit the posteriors until each block costs its bits. `tick` is called after every step."""
        steps = self.effort.fit_steps
        for step in range(steps):
            share = self.prior.pixel_share if step < 0.95 * steps else 1
            self.step(self.effort.lr * min(1, 0.1 + 1.8 * (1 - step / steps)), share)
            if step >= steps // 10 and step % self.effort.adjust_every == 0:
                self.adjust()
            tick()

    def code(self, tick: Callable[[], Any] = lambda: None) -> np.ndarray:
        """Progressive refinement: each coded block is frozen, and the open ones make up for its error."""
        indices = torch.zeros_like(self.rows.bits)
        penalty = None
        if self.effort.a_star:
            penalty = log_arrival_times(self.prior.scheme.block_bits, generator(self.effort.seed, "a*")).to(self.scale)
        for block, values in enumerate(self.rows.plan.blocks):
            indices[:, block], chosen = self.rows.code(block, self.q.mean, self.q.log_std, penalty)
            done = slice(len(values))
            self.weights[:, self.open[done]] = torch.addcmul(self.centre[done], self.scale[done], chosen)
            self._keep_open(slice(len(values), None))
            if not len(self.open):
                break
            for _ in range(self.effort.refine_steps):
                self.step(self.effort.lr / 5, 1)
                if self.q.steps % self.effort.adjust_every == 0:
                    self.adjust()
                tick()
        return indices.cpu().numpy()

    def _keep_open(self, left: slice) -> None:
        self.open = self.open[left]
        self.centre = self.centre[left]
        self.scale = self.scale[left]
        self.q = self.q[:, left]
        self.beta = self.beta[:, left]

    def step(self, lr: float, share: float) -> None:
        """One step of the open weights' posteriors, on this `share` of the pixels."""
        noise = torch.randn(len(self.open), generator=self.rng).to(self.scale.device, non_blocking=True)
        self.weights.index_copy_(1, self.open, torch.addcmul(self.centre, self.scale, self.q.sample(noise)))
        by_weight, self.errors = self.distortion(sample_grid(self.size, share, self.rng))
        by_sample = by_weight.index_select(1, self.open).mul_(self.scale)
        self.q.step(self.q.gradients(by_sample, noise, self.beta), lr, self.prior.scheme.block_bits)

    def adjust(self) -> None:
        """Steer each block's beta towards the block's budget."""
        cost = self.rows.sum_by_block(self.q.kl()) / math.log(2)
        self.log_beta = adjusted(self.log_beta, cost, self.rows.bits, self.effort).clamp(-40, 5)
        self.beta = self.rows.spread(self.log_beta.exp(), len(self.open))

    def distortion(self, grid: tuple[Tensor, ...] | None) -> tuple[Tensor, Tensor]:
        """The gradient of each patch's mean squared error by its weights (patches, n), and that error (patches,)."""
        pixels, rows, columns = on_grid(grid, self.pixels, *self.features)
        mask = None if self.mask is None else on_grid(grid, self.mask, *self.features)[0]
        gradient = torch.zeros_like(self.weights)
        errors = self.weights.new_zeros(len(pixels))

        # A pass takes several small patches, or a band of a large one.
        at_once = GPU_PIXELS if pixels.is_cuda else CPU_PIXELS * (16 if self.prior.arch.layers == 2 else 1)
        height = max(at_once // pixels.shape[3], 1)
        count = max(at_once // pixels[0, 0].numel(), 1)
        for first in range(0, len(pixels), count):
            some = slice(first, first + count)
            for top in range(0, pixels.shape[2], height):
                band = slice(top, top + height)
                weights = self.weights[some].detach().requires_grad_()
                with torch.enable_grad(), self.autocast():
                    picture = self.draw(self.prior.arch, weights, rows[:, band], columns)
                error = torch.sub(picture.detach(), pixels[some, :, band].float(), alpha=1 / 255)
                error = error if mask is None else error.mul_(mask[some, :, band])
                gradient[some] += torch.autograd.grad(picture, weights, error)[0]
                errors[some] += error.square().sum((1, 2, 3))
        return gradient.mul_(2 / pixels[0].numel()), errors / pixels[0].numel()


def encode(
    prior: Prior,
    images: Sequence[np.ndarray],
    payloads: Sequence[int],
    effort: Effort,
    device: torch.device,
    tick: Callable[[float], Any] = lambda _: None,
    **how: Any,
) -> list[np.ndarray]:
    """The indices (rows, blocks) of each image. `tick` gets the number of patches that each step finishes."""
    results = [
        np.zeros_like(prior.plan(image.shape[1:], size).bits) for image, size in zip(images, payloads, strict=True)
    ]
    waiting: dict[tuple[int, ...], list[tuple[int, Job]]] = {}  # (image, job) pairs that can be fitted together

    def run(batch: list[tuple[int, Job]]) -> None:
        fitting = Fitting(prior, [job for _, job in batch], effort, device, **how)
        patches, blocks = fitting.rows.bits.shape
        share = patches / (effort.fit_steps + (blocks - 1) * effort.refine_steps)
        fitting.fit(lambda: tick(share))
        indices = fitting.code(lambda: tick(share))
        for number, job in batch:
            results[number][job.group] = indices[: len(job.group)]
            indices = indices[len(job.group) :]
        batch.clear()

    for number, (image, payload) in enumerate(zip(images, payloads, strict=True)):
        for job in jobs_of(prior, image, payload):
            batch = waiting.setdefault((job.plan.bits.shape[1], *job.pixels.shape[2:]), [])
            if sum(len(other.group) for _, other in batch) + len(job.group) > GROUP:
                run(batch)
            batch.append((number, job))
    for batch in filter(None, waiting.values()):
        run(batch)
    return results
