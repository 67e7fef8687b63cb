"""The `unrolled` model, which is Quintet's own: a few steps of gradient descent, each improved by a tiny CNN.

All that depends on the optics is exact physics, so one set of weights serves many displays, at any size.
"""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.holo.bounded import striped_start
from models.holo.classical import split_in_two
from models.holo.descent import RATE, correction
from models.holo.on_bench import BenchPropagator, downhill_on_bench
from models.holo.propagator import Propagator, unit_field
from models.holo.window import field_for

if TYPE_CHECKING:
    from models.holo.generators import Architecture

WINDOW_STEPS = 12
BRIGHTER = 1.05  # in amplitude, than double phase would be. The stages mend the highlights that this clips.
DARK = 0.02


class Stage(nn.Module):
    """Turns a `correction` into an update of the phase. It starts as gradient descent with momentum."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gains = nn.Parameter(torch.zeros(2))
        self.down = nn.Conv2d(4, 2 * width, 4, stride=2, padding=1)  # a cell for each 2 x 2 of the checkerboard
        self.up = nn.Conv2d(width, 4, 3, padding=1)
        for parameter in self.up.parameters():
            nn.init.zeros_(parameter)

    def forward(self, wanted: Tensor, field: Tensor, last_update: Tensor) -> Tensor:
        """All are (B, 1, *slm), and the first two are complex."""
        turn = field * field.roll(1, -1).conj()  # against the left neighbour, so a constant phase changes nothing
        both = torch.stack([8 * wanted, turn], dim=-1).squeeze(1)  # (B, *slm, 2), complex
        x = torch.view_as_real(both).flatten(-2).movedim(-1, 1)  # (B, 4, *slm), with its channels last in memory
        rows, columns = x.shape[-2:]
        if rows % 2 or columns % 2:
            x = F.pad(x, (0, columns % 2, 0, rows % 2))

        # A gate, because how far a pixel should follow its gradient depends on the phases around it.
        x = F.glu(self.down(x), dim=1)
        learned = F.pixel_shuffle(self.up(x), 2)[..., :rows, :columns].float()

        rate = RATE + 16 * self.gains[0]  # the factors let Adam's small steps move these far enough
        momentum = 0.4 + 8 * self.gains[1]
        return (0.2 * learned).addcmul(rate, wanted.imag).addcmul(momentum, last_update)


class Unrolled(nn.Module):
    """A target amplitude to an SLM's phase, in `arch.depth` stages."""

    def __init__(self, arch: "Architecture") -> None:
        super().__init__()
        self.arch = arch
        self.stages = nn.ModuleList(Stage(arch.width) for _ in range(arch.depth))

    def forward(self, target: Tensor, propagator: Propagator) -> Tensor:
        """(B, 1, *roi) to radians (B, 1, *slm). Under autocast only the CNNs leave float32."""
        if isinstance(propagator, BenchPropagator):
            return self._on_bench(target, propagator)
        picture = field_for(target, propagator.optics, WINDOW_STEPS)
        phase = split_in_two(propagator.back(picture), BRIGHTER)

        update = torch.zeros_like(phase)
        for stage in self.stages:
            field = unit_field(phase)
            update = stage(correction(field, target, propagator, DARK), field, update)
            phase = phase + update
        return self.arch.act_last(phase)

    def _on_bench(self, target: Tensor, bench: BenchPropagator) -> Tensor:
        """As `sgd` does there, it starts from stripes, follows the whole model's gradient, and never wraps."""
        downhills = [downhill_on_bench(picture[0], bench) for picture in target]
        phase = striped_start(target, bench)
        update = torch.zeros_like(phase)
        for index, stage in enumerate(self.stages):
            turn = torch.stack([downhill(one, index) for downhill, one in zip(downhills, phase, strict=True)])
            # In the place of the change in amplitude it gets the phase itself, since -pi and pi differ here.
            update = stage(torch.complex(phase / 16, turn), unit_field(phase), update)
            phase = (phase + update).clamp(*bench.phases.aminmax())
        return phase
