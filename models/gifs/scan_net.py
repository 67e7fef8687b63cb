"""The network for real scans, which are noisy and uneven. Like nearest_net.py it is local, and not the paper's."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import InputError
from models.gifs.network import PairNet, Prediction
from models.gifs.pair_head import End, pair_logit
from models.gifs.surroundings import Surrounding, Surroundings, quadric_terms, window_weights

VECTORS = 7  # that a point hands to the flag head. The last is the surface's normal.
INPUTS = 11  # of each neighbour
CUES = 20  # of the whole surrounding
HEADS = 3  # of attention


@dataclass(frozen=True)
class ScanArchitecture:
    """The sizes of a `ScanNet`."""

    widths: tuple[int, ...] = (32, 128)  # of each neighbour, and of the point
    hidden: int = 48

    def __post_init__(self) -> None:
        if len(self.widths) != 2:
            raise InputError("--encoder scan takes two --widths: of a neighbour, and of a point")


class ScanNet(PairNet):
    """Its context is the `Surroundings` of the points, (B, P, *).

    A point's feature is [hidden, 3 * VECTORS, its height, its surrounding's size]. The height is the distance to the
    surface, with a sign that says on which side of the point's own z axis that lies. So it passes through 0 even where
    noise leaves the surface's place unsure, which an unsigned distance would not.
    """

    reach = 1.0
    at_a_time = 512

    def __init__(self, arch: ScanArchitecture) -> None:
        super().__init__(group=8)
        self.arch = arch
        each, width = arch.widths
        self.first = nn.Linear(INPUTS, each)
        self.gather = nn.Linear(3 * each + CUES, width)
        self.shared = nn.Linear(width, each + HEADS * each)
        self.second = nn.Linear(each, each, bias=False)
        self.merge = nn.Linear(width + (3 + HEADS) * each + 3 * HEADS, width)
        self.residual = nn.Sequential(nn.Linear(width, width), nn.ReLU(inplace=True), nn.Linear(width, width))
        self.plane_head = nn.Linear(width, 2 + HEADS + 3)
        self.for_pairs = nn.Linear(width, arch.hidden + 3 * (VECTORS - 1))
        self.geometry = nn.Linear(3 * VECTORS + 3, arch.hidden, bias=False)
        self.flag_head = nn.Sequential(
            nn.Linear(arch.hidden, arch.hidden), nn.ReLU(inplace=True), nn.Linear(arch.hidden, 1)
        )

    def features(self, context: Tensor, points: Tensor) -> Tensor:
        """Encode each point's surrounding, which already says where the point is."""
        return self._encode(context.flatten(0, -2).float()).unflatten(0, points.shape[:2])

    def features_near(self, cloud: np.ndarray) -> Callable[[np.ndarray], Tensor]:
        """Build the cloud's search tree once. A fourth column says how many points each stands for."""
        masses = cloud[:, 3] if cloud.shape[1] > 3 else np.ones(len(cloud))
        around = Surroundings(np.ascontiguousarray(cloud[:, :3], np.float64), masses)
        return lambda points: self._encode(around(points).to(self.pairs.device))

    def _encode(self, rows: Tensor) -> Tensor:
        local, quadrics, summary, axes, size = Surrounding.of(rows)
        z, x, y, masses = local.unbind(1)  # (P, K)
        lateral = x * x + y * y
        squares = lateral + z * z
        windows = window_weights(squares, masses)
        closest = (-6 * squares).clamp(min=-30).softmax(1)
        weights = torch.cat([windows, closest[:, None]], dim=1)  # (P, 3, K)
        with torch.autocast(rows.device.type, enabled=False):
            fitted = quadrics @ quadric_terms(x, y)
        near_error, wide_error = (z[:, None] - fitted).unbind(1)

        each = [2 * z, x, y, squares.sqrt(), (8 * z).tanh(), 2 * (-4 * lateral).clamp(min=-30).exp(), masses.log()]
        each += [(3 * near_error).tanh(), (20 * near_error).tanh(), 4 * wide_error, (20 * wide_error).tanh()]
        inputs = torch.stack(each, dim=2)  # (P, K, INPUTS)
        errors = summary[:, 3:5]
        cues = [2 * quadrics.flatten(1).clamp(-2, 2), 2 * summary[:, :3], 8 * errors, (errors + 0.003).log() / 2 + 1.5]
        cues.append(5 * summary[:, 5:])

        # A PointNet: a layer on each neighbour, then weighted means over the neighbours.
        h = self.first(inputs).relu_()  # (P, K, C)
        f = self.gather(torch.cat([(weights @ h).flatten(1), *cues], dim=1)).relu_()  # (P, width)

        # A second round, in which attention picks the neighbours that lie on the same surface as the point's foot.
        shared, queries = self.shared(f).split([h.shape[2], HEADS * h.shape[2]], dim=1)
        h = self.second(h).add_(shared[:, None]).relu_()
        scores = (queries.unflatten(1, (HEADS, -1)) @ h.mT).float() / 2  # (P, HEADS, K)
        attention = (scores + windows[:, 1:].log()).softmax(2)
        pooled = torch.cat([weights, attention], dim=1) @ h
        picked = (attention[:, :, None] * local[:, None, :3]).sum(3)  # (P, HEADS, 3): each head's mean neighbour
        f = self.merge(torch.cat([f, pooled.flatten(1), 2 * picked.flatten(1)], dim=1)).relu_()
        f = (f + self.residual(f)).relu()

        # The height is a mixture of five estimates, and the slope one of the two quadrics'. Both get a correction.
        mixture, correction, tilt = self.plane_head(f).float().split([2 + HEADS, 1, 2], dim=1)
        estimates = torch.cat([quadrics[..., 0], picked[..., 0]], dim=1)
        height = (mixture.softmax(1) * estimates).sum(1, keepdim=True) + 0.1 * correction
        slope = (mixture[:, :2, None].softmax(1) * quadrics[..., 1:3]).sum(1) + 0.3 * tilt
        normal = F.normalize(F.pad(-slope, (1, 0), value=1), dim=1)

        hidden, vectors = self.for_pairs(f).float().split([self.arch.hidden, 3 * (VECTORS - 1)], dim=1)
        vectors = torch.cat([vectors.unflatten(1, (3, -1)), normal[..., None]], dim=2)  # (P, 3, VECTORS)
        vectors = (axes[..., None] * vectors[:, :, None]).sum(1)  # back in the cloud's frame
        return torch.cat([hidden, vectors.flatten(1), size * height, size], dim=1)

    def distance(self, features: Tensor) -> Tensor:
        """The height: the distance, with a sign."""
        return features[..., -2]

    def flag(self, one: Tensor, other: Tensor, offset: Tensor) -> Tensor:
        """See pair_head.py."""
        length = offset.norm(dim=-1, keepdim=True)
        p = self._unsigned(one, length)
        q = self._unsigned(other, length)
        return pair_logit(p, q, offset, self.geometry, self.flag_head)

    def losses(
        self, prediction: Prediction, context: Tensor, true_distances: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The training loss of each crossing flag (B, G, pairs), and of each distance (B, G, n)."""
        flags, distances = prediction
        flag_loss = F.binary_cross_entropy_with_logits(flags, labels, reduction="none")
        # Distances have a sign. That is a toss-up halfway between two layers, so half the loss ignores it.
        signed_error = (distances - true_distances).abs()
        unsigned_error = (distances.abs() - true_distances.abs()).abs()
        radius = Surrounding.of(context).size.squeeze(-1)  # so that sparse and dense clouds count alike
        return flag_loss, (signed_error + unsigned_error) / (2 * radius)

    def _unsigned(self, features: Tensor, length: Tensor) -> End:
        """The height's sign moves into the normal, which then points towards the surface."""
        end = End.of(features, self.arch.hidden, VECTORS)
        sign = (12 * (end.distance / length)).tanh()
        signs = F.pad(sign, (VECTORS - 1, 0), value=1)  # the other vectors stay as they are
        return end._replace(vectors=end.vectors * signs[..., None, :], distance=end.distance.abs())
