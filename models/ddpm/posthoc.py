"""The maths of post-hoc EMA (Karras et al., EDM2, arXiv 2312.02696, section 3 and appendix C).

A power average at step t gives step s the weight (gamma + 1) s^gamma / t^(gamma + 1). Its length is the standard
deviation of that profile over t. Any such profile is nearly a weighted sum of a few stored ones, so the length can be
chosen after training.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

LONGEST = 0.28  # a plain mean, with gamma = 0, has the length 0.2887


@dataclass(frozen=True)
class Profile:
    """How an average of this `length`, taken at this `step`, weights the steps before it."""

    step: int
    length: float

    @property
    def gamma(self) -> float:
        """It solves length^2 = (gamma + 1) / ((gamma + 2)^2 (gamma + 3))."""
        q = self.length**-2
        return float(np.roots([1, 7, 16 - q, 12 - q]).real.max())

    @property
    def decay(self) -> float:
        """The share of the previous step's average that this one keeps."""
        return (1 - 1 / self.step) ** (self.gamma + 1)


def overlaps(rows: Sequence[Profile], columns: Sequence[Profile]) -> np.ndarray:
    """The integral of the product of each two profiles: (len(rows), len(columns))."""
    t_a, gamma_a = np.array([[profile.step, profile.gamma] for profile in rows]).T[..., None]
    t_b, gamma_b = np.array([[profile.step, profile.gamma] for profile in columns]).T
    earlier = np.minimum(t_a, t_b)
    later = np.maximum(t_a, t_b)
    later_gamma = np.where(t_a < t_b, gamma_b, gamma_a)
    return (gamma_a + 1) * (gamma_b + 1) * (earlier / later) ** later_gamma / ((gamma_a + gamma_b + 1) * later)


def mixture(stored: Sequence[Profile], wanted: Profile) -> tuple[list[float], float]:
    """Each stored profile's share in the least-squares fit of the wanted one, and the fit's relative error."""
    among_stored = overlaps(stored, stored)
    with_wanted = overlaps(stored, [wanted])[:, 0]
    shares = np.linalg.solve(among_stored, with_wanted)
    shares /= shares.sum()  # so that a weight which never moved stays as it is

    squared_size = overlaps([wanted], [wanted]).item()
    squared_error = shares @ among_stored @ shares - 2 * shares @ with_wanted + squared_size
    return shares.tolist(), float(max(squared_error, 0) / squared_size) ** 0.5
