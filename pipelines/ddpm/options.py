"""The flags of `sample`, `evaluate` and `export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from common.config import Options, option

SamplerName = Literal["dpm++", "ddim", "ancestral"]
Mode = Literal["normal", "denoising_process", "interpolation", "coarse_to_fine", "inpaint"]


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """Which model to use, and where to write."""

    checkpoint: str | None = option(None, "a run folder or checkpoint, a diffusers folder or hub name, or a .pth file")
    output: Path | None = option(None, "folder to write to (default: inside the run's folder)")
    image_size: int | None = option(None, "side of the images, in pixels (default: the model's)", least=1, most=2048)
    use_ema: bool = option(True, "use the moving average of the weights, not the last ones")
    variance: Literal["small", "large"] = option(
        "small", "variance of an ancestral step; large gave the paper's CIFAR-10 FID"
    )


@dataclass(frozen=True, kw_only=True)
class SamplerOptions(ModelOptions):
    """How to draw samples."""

    sampler: SamplerName | None = option(None, "sampler (default: dpm++; ancestral if --mode is not normal)")
    sample_steps: int | None = option(
        None, "denoising steps (default: 20 for dpm++, 50 for ddim, all for ancestral)", least=1
    )
    spacing: Literal["logsnr", "trailing"] | None = option(
        None, "how the denoising steps are spaced (default: logsnr for dpm++, else trailing)"
    )
    eta: float = option(0.0, "share of fresh noise in a DDIM step", least=0, most=1)
    label: str | None = option(None, "class that a conditional model draws (default: each in turn)")
    guidance: float = option(1.0, "classifier-free guidance: 0 ignores the label, above 1 stresses it", least=0)
    batch_size: int = option(64, "images that each rank draws at a time", least=1)
    data_dir: Path | None = option(None, "real images (default: those that the model was trained on)")
    cache_dir: Path | None = option(None, "folder for decoded images and their features (default: as in training)")


@dataclass(frozen=True, kw_only=True)
class SampleConfig(SamplerOptions):
    """The flags of `sample`."""

    mode: Mode = option(
        "normal",
        "normal draws images and their grid; denoising_process animates the grid; interpolation mixes two images in a"
        " row; coarse_to_fine makes such rows from several noise levels; inpaint fills a hole",
    )
    count: int | None = option(None, "images to draw (default: one batch)", least=1, most=10**6)
    save_path: Path | None = option(None, "write only the grid or the GIF, to this file")
    show_estimate: bool = option(False, "in denoising_process, show the estimated clean image instead of the noisy one")
    image: Path | None = option(None, "image file to inpaint, or to interpolate from")
    image2: Path | None = option(None, "image file to interpolate to")
    image_idx1: int = option(0, "index into the data's test split, used if there is no --image", least=0)
    image_idx2: int = option(1, "index into the data's test split, used if there is no --image2", least=0)
    mask: Path | None = option(None, "for inpaint, a picture that is white, or painted, where to fill in")
    points: int = option(10, "images in a row of an interpolation", least=2, most=1000)
    rows: int = option(9, "rows that coarse_to_fine draws", least=2, most=1000)
    interpolate_at: int | None = option(None, "diffusion step at which images are mixed (default: T / 2)", least=0)
    shared_noise: bool = option(True, "add the same noise to both images of an interpolation")


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(SamplerOptions):
    """The flags of `evaluate`."""

    count: int | None = option(None, "samples to score (default: 50,000 for FID, else 1,000)", least=2, most=10**6)
    features: str = option(
        "auto", "network whose features are compared: inception (FID), mlp, random-cnn or timm's; auto never downloads"
    )
    feature_weights: Path | None = option(None, "weights file of the Inception or timm network")
    against: Literal["train", "held-out"] | None = option(
        None, "real images to compare with (default: train for FID, as in papers, else held-out)"
    )
    stats: Path | None = option(None, "an .npz file of mu and sigma to compare with, instead of real images")
