"""DDPM's training step beside diffusers', and its preview beside the paper's sampler."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import Row, interleaved, speed_up
from common.errors import require
from common.guard import StepGuard
from common.runtime.devices import resolve_precision
from common.world import World
from models.ddpm.convert import to_diffusers
from models.ddpm.diffusion import Diffusion, Process
from models.ddpm.sampler import Sampler
from models.ddpm.unet import Architecture, UNet, best_layout
from models.ema import update_ema
from pipelines.ddpm.drawing import Drawing
from train_ddpm import Config, denoising_loss

DEMO = Architecture(16, 1, (16, 32, 32), blocks=1, attention_levels=(), groups=4, dropout=0)


def our_step(arch: Architecture, pixels: Tensor, world: World) -> Callable[[], None]:
    """A function that takes one of train_ddpm.py's steps on these pixels."""
    net = UNet(arch).to(world.device, memory_format=best_layout(world.device))  # type: ignore[call-overload]
    ema = copy.deepcopy(net)
    diffusion = Diffusion(Process()).to(world.device)
    guard = StepGuard(torch.optim.AdamW(net.parameters(), 2e-4, fused=True), Config(), world)

    def step() -> None:
        t = torch.randint(1000, (len(pixels),), device=world.device)
        batch = pixels / 127.5 - 1, t, torch.randn(pixels.shape, device=world.device), t
        guard.scale(denoising_loss(net, diffusion, batch, world).mean()).backward()
        guard.step(1, max_norm=1)
        update_ema(ema, net, 1, 0.9999)

    return step


def diffusers_step(arch: Architecture, pixels: Tensor, world: World, layout: torch.memory_format) -> Callable[[], None]:
    """The same network, with diffusers' fastest options: a fused optimiser and the foreach average."""
    diffusers = require("diffusers")
    config, _ = to_diffusers(UNet(arch).state_dict(), arch)
    net = diffusers.UNet2DModel.from_config(config).to(world.device, memory_format=layout).train()
    ema = require("diffusers.training_utils").EMAModel(net.parameters(), foreach=True)
    optimizer = torch.optim.AdamW(net.parameters(), 2e-4, fused=True)
    scheduler = diffusers.DDPMScheduler()

    def step() -> None:
        x0 = pixels / 127.5 - 1
        t = torch.randint(1000, (len(pixels),), device=world.device)
        noise = torch.randn_like(x0)
        with world.autocast():
            output = net(scheduler.add_noise(x0, noise, t), t).sample
        F.mse_loss(output.float(), noise).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        ema.step(net.parameters())

    return step


def run(device: torch.device) -> Iterator[Row]:
    """This benchmark's rows of the table."""
    world = World(device=device, precision=resolve_precision("auto", device))
    paper_batch = 128 if device.type == "cuda" else 4
    for name, arch, batch, rounds in (("demo", DEMO, 64, 41), ("cifar10", Architecture(), paper_batch, 9)):
        pixels = torch.randint(256, (batch, *arch.image_shape), dtype=torch.uint8, device=device)
        layouts = {"diffusers": torch.contiguous_format, "diffusers in channels_last": torch.channels_last}
        steps = {label: diffusers_step(arch, pixels, world, layout) for label, layout in layouts.items()}
        seconds = interleaved({"ours": our_step(arch, pixels, world), **steps}, rounds, device)
        fastest = min(layouts, key=lambda label: sum(seconds[label]))
        yield speed_up(f"DDPM step with EMA, `{name}` network, batch {batch}", seconds, "ours", fastest)

    net = UNet(DEMO).to(device, memory_format=best_layout(device)).eval()  # type: ignore[call-overload]
    process = Process(schedule="cosine", prediction="v")
    samplers = {"preview": Sampler(net, process), "1,000 ancestral steps": Sampler(net, process, "ancestral")}
    draws = {
        label: partial(Drawing(sampler, DEMO.image_shape, world), range(16)) for label, sampler in samplers.items()
    }
    yield speed_up(f"DDPM preview of 16 images ({samplers['preview']})", interleaved(draws, 5, device), *samplers)
