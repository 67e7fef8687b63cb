"""The Python API's model."""

from dataclasses import replace

import torch
from torch import Tensor

from common.errors import InputError
from common.world import World
from pipelines.ddpm.drawing import Conditions, drawing_of
from pipelines.ddpm.model import Model, guided_by
from pipelines.ddpm.options import SampleConfig, SamplerName
from pipelines.isolation import isolated


class Pipeline:
    """A trained model on a device. `pipelines.ddpm.load` makes one."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model = model
        self.device = device
        self.net = model.network(device)
        self.classes = model.arch.classes

    @isolated
    def sample(
        self,
        count: int | None = None,
        *,
        seed: int = 0,
        label: str | None = None,
        guidance: float | None = None,
        sampler: SamplerName | None = None,
        steps: int | None = None,
        batch_size: int = 64,
        guide: "Pipeline | None" = None,
        condition: Tensor | None = None,
    ) -> Tensor:
        """uint8 (count, C, H, W) on the CPU: the images that the `sample` command draws in fp32 with these flags.

        A model with a condition of its own needs `condition` (N, ...), and draws one sample for each by default. Any
        other draws 16. A model of a float array gives floats.
        """
        cfg = SampleConfig(  # it refuses what the flags would
            count=count,
            seed=seed,
            label=label,
            guidance=guidance,
            sampler=sampler,
            sample_steps=steps,
            batch_size=batch_size,
        )
        world = World(device=self.device)
        model = guided_by(self.model, guide.model) if guide else self.model
        drawing = drawing_of(model, cfg, world, self._conditions(condition), (self.net, guide.net if guide else None))
        cfg = replace(cfg, count=cfg.count or (16 if condition is None else len(condition)))

        def draw(indices: range) -> Tensor:
            return drawing.decoder.floats(drawing.values(indices)) if drawing.decoder.keeps_floats else drawing(indices)

        assert cfg.count is not None
        return torch.cat(world.map(draw, cfg.count, cfg.batch_size))

    def _conditions(self, condition: Tensor | None) -> Conditions | None:
        shape = self.model.condition_shape
        if shape is None and condition is not None:
            raise InputError("this model takes no `condition`; for a class, pass `label`")
        if shape is None:
            return None
        if condition is None or not len(condition):
            raise InputError(f"this model needs `condition`, with a tensor of the shape {shape} for each sample")
        given = torch.as_tensor(condition)
        given = given.float() if given.is_floating_point() else given
        self.model.check_conditions(given)
        return lambda indices: given[[index % len(given) for index in indices]]
