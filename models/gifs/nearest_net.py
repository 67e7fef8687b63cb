"""A small network that reads each point's nearest cloud points instead of a grid. It is not the paper's."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import InputError
from models.gifs.neighbourhoods import Neighbourhood, Neighbourhoods, wide_weights
from models.gifs.network import PairNet, Prediction
from models.gifs.pair_head import End, pair_logit

VECTORS = 9  # that a point hands to the flag head


@dataclass(frozen=True)
class NearestArchitecture:
    """The sizes of a `NearestNet`."""

    widths: tuple[int, ...] = (32, 96)  # of each neighbour, and of the point
    hidden: int = 48

    def __post_init__(self) -> None:
        if len(self.widths) != 2:
            raise InputError("--encoder nearest takes two --widths: of a neighbour, and of a point")


def _mlp(inputs: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, 1))


class NearestNet(PairNet):
    """Its context is the `Neighbourhoods` of the points, (B, P, *).

    A point's feature is all that the heads need of it: [hidden, 3 * VECTORS, its distance, its neighbourhood's size].
    """

    reach = 1.0
    at_a_time = 4096

    def __init__(self, arch: NearestArchitecture) -> None:
        super().__init__(group=8)
        self.arch = arch
        each, width = arch.widths  # of each neighbour, and of the point
        self.first = nn.Linear(8, each)
        self.second = nn.Linear(each, each, bias=False)
        self.shared = nn.Linear(2 * each + 10, each)
        self.merge = nn.Linear(4 * each + 10, width)
        self.residual = nn.Linear(width, width)
        self.distance_head = _mlp(width, arch.hidden)
        self.for_pairs = nn.Linear(width, arch.hidden + 3 * (VECTORS - 1))
        self.geometry = nn.Linear(3 * VECTORS + 3, arch.hidden, bias=False)
        self.flag_head = _mlp(arch.hidden, arch.hidden)

    def features(self, context: Tensor, points: Tensor) -> Tensor:
        """Encode each point's neighbourhood, which already says where the point is."""
        return self._encode(context.flatten(0, -2).float()).unflatten(0, points.shape[:2])

    def features_near(self, cloud: np.ndarray) -> Callable[[np.ndarray], Tensor]:
        """Build the cloud's search tree once, for any number of points."""
        around = Neighbourhoods(cloud)
        return lambda points: self._encode(around(points).to(self.pairs.device))

    def _encode(self, rows: Tensor) -> Tensor:
        local, summary, axes, size = Neighbourhood.of(rows)
        z, x, y, error = local.unbind(1)  # (P, K)
        lateral = x * x + y * y
        squares = lateral + z * z
        weights = torch.stack([wide_weights(squares), (-6 * squares).softmax(1)], dim=1)  # (P, 2, K): wide and narrow
        each = 2 * z, x, y, squares.sqrt(), 4 * error, (20 * error).tanh(), (8 * z).tanh(), 2 * (-4 * lateral).exp()
        cues = torch.cat([2 * summary[:, :9], 5 * summary[:, 9:]], dim=1)

        # Two rounds of a PointNet: a layer on each neighbour, then weighted means over the neighbours.
        inputs = torch.stack(each, dim=1).mT.contiguous()  # (P, K, 8)
        h = self.first(inputs.flatten(0, 1)).relu_().unflatten(0, z.shape)  # (P, K, C)
        pooled = torch.cat([(weights @ h).flatten(1), cues], dim=1)
        h = (self.second(h) + self.shared(pooled)[:, None]).relu_()
        f = self.merge(torch.cat([(weights @ h).flatten(1), pooled], dim=1)).relu_()
        f = f + self.residual(f).relu_()

        height = summary[:, :1] + 0.3 * self.distance_head(f).float()  # a correction to the quadric's
        hidden, vectors = self.for_pairs(f).float().split([self.arch.hidden, 3 * (VECTORS - 1)], dim=1)
        towards = F.pad((20 * height).tanh(), (0, 2))[..., None]  # along z, to the surface
        vectors = torch.cat([vectors.unflatten(1, (3, -1)), towards], dim=2)  # (P, 3, VECTORS)
        vectors = (axes[..., None] * vectors[:, :, None]).sum(1)  # back in the unit frame
        return torch.cat([hidden, vectors.flatten(1), size * height.abs(), size], dim=1)

    def distance(self, features: Tensor) -> Tensor:
        """`_encode` has worked it out already."""
        return features[..., -2]

    def flag(self, one: Tensor, other: Tensor, offset: Tensor) -> Tensor:
        """See pair_head.py."""
        p = End.of(one, self.arch.hidden, VECTORS)
        q = End.of(other, self.arch.hidden, VECTORS)
        return pair_logit(p, q, offset, self.geometry, self.flag_head)

    def losses(
        self, prediction: Prediction, context: Tensor, true_distances: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The training loss of each crossing flag (B, G, pairs), and of each distance (B, G, n)."""
        flags, distances = prediction
        flag_loss = F.binary_cross_entropy_with_logits(flags, labels, reduction="none")
        # In units of the rms distance to the nearest cloud points, so that sparse and dense clouds count alike.
        radius = Neighbourhood.of(context).size.squeeze(-1)  # (B, G, n)
        return flag_loss, (distances - true_distances).abs() / radius
