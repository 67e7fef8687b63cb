"""A model's bits per dimension on test images, beside two simple lossless codes."""

import io
import math
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from common.journal import Once, every_time
from common.runtime.devices import full_fp32
from common.seeding import generators
from common.world import World
from data.image_sets.dataset import ImageData, ImageSet
from models.ddpm.bound import Bound, strata
from pipelines.ddpm.features import fitting_subset
from pipelines.ddpm.model import Model
from pipelines.ddpm.options import ScoreConfig

CONVENTIONS = {
    "bits_per_dim": "mean code length of a test image over its C x H x W values; the model's is its variational bound",
    "standard_error": "over the images, so it covers both their choice and the steps and noise that each one drew",
    "histogram": "each value coded by how often it follows the value to its left in the training images",
    "webp": "the size of a lossless WebP file, header included",
}


def measure_likelihood(
    cfg: ScoreConfig, model: Model, real: ImageData, count: int, world: World, once: Once = every_time
) -> dict[str, Any]:
    """The bound on at most `count` test images, for eval.json. Call it on all ranks."""
    assert model.process is not None
    images = real.test.subset(count)
    variance = cfg.variance or model.process.variance
    runs = strata(model.process.timesteps, cfg.bound_steps)
    bound = Bound(model.network(world.device), model.process, variance, world.device)
    uses_labels = bool(model.arch.classes) and model.arch.classes == real.classes and images.has_labels
    histogram = _histogram_code(fitting_subset(real.train))

    def measure(indices: range) -> Tensor:
        pixels = images[indices]
        labels = images.labels(indices) if uses_labels else None
        rngs = generators(images.rows[list(indices)].tolist(), cfg.seed, "bound")
        with full_fp32(world.device):  # the first steps' noise is finer than bf16's rounding
            terms = bound.terms(pixels, labels, runs, rngs)
        histogram_bits = histogram[_pairs(pixels)].mean(dim=(1, 2, 3))
        return torch.column_stack([terms, histogram_bits, _webp_bits(pixels)])

    table = torch.cat(world.map(once(measure), len(images), cfg.batch_size, "bound"))
    terms = table[:, :-2]
    bits = {"model": terms.sum(1), "histogram": table[:, -2], "webp": table[:, -1]}
    means = terms.mean(0).tolist()
    return {
        "images": f"{len(images):,} {real.test_name} images of {real.name}",
        "steps": len(runs),
        "timesteps": model.process.timesteps,
        "variance": variance,
        "given_the_class": uses_labels,
        "scores": {source: _mean_and_error(values) for source, values in bits.items()},
        "terms": {"decoder": means[0], "steps": sum(means[1:-1]), "prior": means[-1]},
        "runs": [{"first": run[0], "last": run[-1], "bits_per_dim": means[index]} for index, run in enumerate(runs)],
        "conventions": CONVENTIONS,
        "items": {"image": images.rows.tolist(), "bits_per_dim": bits["model"].tolist()},
    }


def _mean_and_error(values: Tensor) -> dict[str, float]:
    return {"bits_per_dim": float(values.mean()), "standard_error": float(values.std()) / math.sqrt(len(values))}


def _pairs(pixels: Tensor) -> Tensor:
    """256 times each value's left neighbour, plus the value. Left of the first column is the pixel above it."""
    values = pixels.long()
    left = values.roll(1, dims=3)
    left[..., 0] = values[..., 0].roll(1, dims=2)
    left[..., 0, 0] = 0
    return 256 * left + values


def _histogram_code(images: ImageSet) -> Tensor:
    """The bits of each of `_pairs`' numbers: (256 * 256,)."""
    counts = torch.zeros(256 * 256, dtype=torch.float64)
    for chunk in images.chunks(64):
        counts += _pairs(chunk).flatten().bincount(minlength=len(counts))
    counts = counts.view(256, 256) + 0.5  # so that a pair that was never seen has a code
    return -(counts / counts.sum(1, keepdim=True)).log2().flatten()


def _webp_bits(pixels: Tensor) -> Tensor:
    sizes = []
    for image in pixels:
        file = io.BytesIO()
        Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(file, "WEBP", lossless=True, quality=100)
        sizes.append(file.tell())
    return 8 * torch.tensor(sizes, dtype=torch.float64) / pixels[0].numel()
