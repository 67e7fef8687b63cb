"""The flow transformer's training step beside diffusers' DiT of the same size, eager and compiled."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.measure import Row, interleaved, speed_up
from common.errors import require
from common.runtime.devices import resolve_precision
from common.world import World
from examples.train_flow import PRESETS, Config, build_network, flow_loss
from models.flow.jit import Shapes

CLASSES = tuple(map(str, range(10)))


class DiT(nn.Module):
    """With our patches, width, depth and heads. It has no rotary positions, no norm on q and k, and no class tokens."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.net = require("diffusers").DiTTransformer2DModel(
            num_attention_heads=cfg.heads,
            attention_head_dim=cfg.width // cfg.heads,
            in_channels=3,
            num_layers=cfg.depth,
            sample_size=cfg.image_size,
            patch_size=cfg.patch,
            num_embeds_ada_norm=len(CLASSES),
        )

    def forward(self, z: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        """As our network's."""
        return self.net(z, t, labels).sample


def step_of(net: Any, cfg: Config, batch: int, is_compiled: bool, world: World) -> Callable[[], None]:
    """A function that takes a step of the script's loss and optimiser."""
    net.to(world.device)
    optimizer = torch.optim.AdamW(net.parameters(), 1e-4, fused=True)
    model: Any = torch.compile(net) if is_compiled else net
    x = torch.randn(batch, 3, cfg.image_size, cfg.image_size, device=world.device)
    labels = torch.zeros(batch, dtype=torch.long, device=world.device)
    inputs = x, labels, torch.rand(batch, device=world.device), torch.randn_like(x)

    def step() -> None:
        flow_loss(model, inputs, cfg, world).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def run(device: torch.device, modes: tuple[bool, ...] = (False, True)) -> Iterator[Row]:
    """The rows of the table."""
    world = World(device=device, precision=resolve_precision("auto", device))
    for preset, batch, rounds in (("small", 32, 41), ("b16", 128 if device.type == "cuda" else 2, 11)):
        cfg = Config(**PRESETS[preset])
        for is_compiled in modes:
            nets = {"ours": build_network(Shapes(cfg.image_size, 3, CLASSES), cfg), "diffusers' DiT": DiT(cfg)}
            steps = {name: step_of(net, cfg, batch, is_compiled, world) for name, net in nets.items()}
            name = f"Flow `{preset}`, batch {batch}, {'compiled' if is_compiled else 'eager'}"
            yield speed_up(name, interleaved(steps, rounds, device), *nets)
