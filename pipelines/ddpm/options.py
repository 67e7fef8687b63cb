"""The flags of `sample`, `evaluate` and `export`."""

import math
from dataclasses import dataclass, fields
from itertools import product
from pathlib import Path
from typing import Literal

from common.config import OnCpu, Options, option
from common.errors import InputError
from models.ddpm.posthoc import LONGEST

SamplerName = Literal["dpm++", "ddim", "ancestral"]
Mode = Literal["normal", "denoising_process", "interpolation", "coarse_to_fine", "inpaint"]

SHIPPED = "digits-v1"
NPZ = "samples.npz"
PICTURES = {  # the file that each mode writes
    "normal": "grid.png",
    "denoising_process": "denoising_process.gif",
    "interpolation": "interpolation.png",
    "coarse_to_fine": "coarse_to_fine.png",
    "inpaint": "grid.png",
}
GUIDANCE = "strength of classifier-free guidance, or of --guide; 1 is none (default: the run's own, else 1)"
MOST_IN_A_SWEEP = 200


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """Which model to use, and where to write."""

    checkpoint: str | None = option(
        None, f"a run folder, checkpoint or export, a diffusers folder or hub name, or a .pth file (default: {SHIPPED})"
    )
    output: Path | None = option(None, "folder to write to (default: the run's folder, else one in runs/)")
    image_size: int | None = option(None, "side of the images, in pixels (default: the model's)", least=1, most=2048)
    image_width: int | None = option(None, "width, if it differs; --image-size is then the height", least=1, most=2048)
    use_ema: bool = option(True, "use the moving average of the weights, not the last ones")
    ema_length: float | None = option(
        None, "mix an average of this length, such as 0.08, from the run's snapshots", least=0.001, most=LONGEST
    )
    variance: Literal["small", "large"] | None = option(
        None, "variance of an ancestral step and of the bound (default: an imported model's own, else small)"
    )


@dataclass(frozen=True, kw_only=True)
class ExportConfig(ModelOptions, OnCpu):
    """The flags of `export`."""

    MAIN_FLAGS = "checkpoint format output"
    IDLE_FLAGS = "colour_profiles image_bits skip_unreadable"

    output: Path | None = option(None, "a folder, or a .safetensors file (default: in the run's folder)")
    format: Literal["diffusers", "safetensors"] = option(
        "diffusers", "a folder for diffusers' DDPMPipeline, or one small file that --checkpoint takes"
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
    guidance: float | None = option(None, GUIDANCE, least=0)
    guidance_interval: tuple[float, ...] = option(
        (), "lowest and highest t that is guided (default: the run's, or all)", least=0
    )
    guide: str | None = option(None, "for autoguidance, a weaker model of the same data: smaller, or trained less")
    guide_ema_length: float | None = option(None, "the guide's --ema-length", least=0.001, most=LONGEST)
    batch_size: int = option(64, "images that each rank draws at a time", least=1)
    data_dir: Path | None = option(None, "real images (default: those that the model was trained on)")
    cache_dir: Path | None = option(None, "folder for decoded images and their features (default: as in training)")
    vae: str | None = option(None, "for a model of latents: where its autoencoder is now, if it has moved")

    @property
    def computes_bound(self) -> bool:
        """The bound uses --variance with any sampler."""
        return False


@dataclass(frozen=True, kw_only=True)
class SampleConfig(SamplerOptions):
    """The flags of `sample`."""

    MAIN_FLAGS = "count label output checkpoint seed mode"

    output: Path | None = option(
        None, "a folder, or a file as for --save-path (default: generated/ in the run's folder)"
    )
    mode: Mode = option(
        "normal",
        "normal draws images and their grid; denoising_process animates the grid; interpolation mixes two images in a"
        " row; coarse_to_fine makes such rows from several noise levels; inpaint fills a hole",
    )
    count: int | None = option(None, "images to draw (default: one batch)", least=1, most=10**6)
    npz: bool = option(False, "write the images as one samples.npz in ADM's layout, not as a file each")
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
class ScoreConfig(SamplerOptions):
    """The flags of `evaluate`, with one value for each."""

    MAIN_FLAGS = "checkpoint samples data_dir count features output"

    samples: Path | None = option(None, "anyone's samples to score instead of a model's: a folder, an .npz or a zip")
    count: int | None = option(
        None, "images to score (default: all --samples; 50,000 with papers' networks, else 1,000)", least=2, most=10**6
    )
    only: Literal["samples", "bound"] | None = option(None, "score only samples, or only the bits per dimension")
    bound_steps: int = option(20, "diffusion steps that each image's bound is estimated from, up to all", least=2)
    features: str = option(
        "auto",
        "networks whose features are compared, with commas between: inception (FID), dinov2, dinov2-small, mlp,"
        " random-cnn or timm's; auto never downloads",
    )
    feature_weights: Path | None = option(None, "weights file of the first of those networks")
    against: Literal["train", "held-out"] | None = option(
        None, "real images to compare with; held-out is the test split, if any (default: train with papers' networks)"
    )
    stats: Path | None = option(None, "an .npz of mu and sigma to compare with, such as ADM's reference batch")

    @property
    def computes_bound(self) -> bool:
        """The bound uses --variance with any sampler."""
        return self.only != "samples"


SWEPT = ("ema_length", "guidance", "sample_steps")


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(ScoreConfig):
    """The flags of `evaluate`. Three of them take several values, and the best are chosen on the validation images."""

    ema_length: tuple[float, ...] = option(  # type: ignore[assignment]
        (),
        "mix an average of this length, such as 0.08, from the run's snapshots; several are swept",
        least=0.001,
        most=LONGEST,
    )
    guidance: tuple[float, ...] = option((), f"{GUIDANCE}; several are swept", least=0)  # type: ignore[assignment]
    sample_steps: tuple[int, ...] = option(  # type: ignore[assignment]
        (), "denoising steps (default: the sampler's own); several are swept", least=1
    )

    def choices(self) -> list[ScoreConfig]:
        """Every combination of those values."""
        values = [list(dict.fromkeys(getattr(self, name))) or [None] for name in SWEPT]
        if math.prod(map(len, values)) > MOST_IN_A_SWEEP:
            raise InputError(f"a sweep can have {MOST_IN_A_SWEEP} combinations: give fewer values")
        shared = {spec.name: getattr(self, spec.name) for spec in fields(ScoreConfig)}
        return [ScoreConfig(**shared | dict(zip(SWEPT, chosen, strict=True))) for chosen in product(*values)]
