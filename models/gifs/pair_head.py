"""The flag head that the two local networks share: whether the surface lies between two points, p and q."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn


class End(NamedTuple):
    """A view of the feature of one point of a pair."""

    hidden: Tensor  # (..., hidden)
    vectors: Tensor  # (..., 3, vectors)
    distance: Tensor  # (..., 1): to the surface
    size: Tensor  # (..., 1): of its neighbourhood

    @classmethod
    def of(cls, features: Tensor, hidden: int, vectors: int) -> Self:
        """Split features that have this many hidden units and vectors."""
        units, directions, distance, size = features.split([hidden, 3 * vectors, 1, 1], dim=-1)
        return cls(units, directions.unflatten(-1, (3, -1)), distance, size)


def pair_logit(p: End, q: End, offset: Tensor, geometry: nn.Module, head: nn.Module) -> Tensor:
    """The pair is read from each end, and the maximum of the two makes it symmetric. `offset` goes from p to q."""
    length = offset.norm(dim=-1, keepdim=True)
    direction = (offset / length)[..., None]

    # Only dot products and ratios of lengths, so turning or scaling the shape changes nothing.
    along_p = (p.vectors * direction).sum(-2)
    along_q = -(q.vectors * direction).sum(-2)
    between = (p.vectors * q.vectors).sum(-2)
    u_p = (p.distance / length).clamp(max=2)
    u_q = (q.distance / length).clamp(max=2)
    from_p = p.hidden + geometry(torch.cat([along_p, along_q, between, u_p, u_q, length / p.size], dim=-1))
    from_q = q.hidden + geometry(torch.cat([along_q, along_p, between, u_q, u_p, length / q.size], dim=-1))
    return 3 * head(torch.maximum(from_p, from_q).relu()).squeeze(-1).float()
