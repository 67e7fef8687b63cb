"""The flags of `encode`, `decode` and `evaluate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from common.config import OnCpu, Options, inputs, option
from common.errors import InputError
from pipelines.inr.model import LOADER, SHIPPED
from pipelines.options import CheckpointOptions

EffortName = Literal["fast", "normal", "high", "paper"]
TuneName = Literal["eye", "psnr"]
USUAL_QUALITY = 60

# The flags of `EncoderOptions` that only one of the models has.
COMBINER_FLAGS = (
    "refine_steps",
    "lr",
    "adjust_every",
    "adjust_most",
    "slack",
    "a_star",
    "block_bits",
    "block_size",
    "candidate_seed",
)
LATENT_FLAGS = ("side_steps", "beam")
FOREIGN_FLAGS = {"COMBINER": LATENT_FLAGS, "latent": COMBINER_FLAGS, "context": (*COMBINER_FLAGS, "side_steps")}


@dataclass(frozen=True, kw_only=True)
class Blocks(Options):
    """How COMBINER codes weights. It is part of a prior, but not of its training: `encode` can make another prior."""

    block_bits: int | None = option(
        None, "most bits that COMBINER spends on a block, the paper's kappa (default: 16)", least=4, most=20, free=True
    )
    block_size: int | None = option(
        None, "most weights in one of COMBINER's blocks (default: 128)", least=1, most=512, free=True
    )
    candidate_seed: int | None = option(
        None, "seed of the candidates that COMBINER's encoder and decoder share (default: 22)", least=0, free=True
    )


@dataclass(frozen=True, kw_only=True)
class ModelOptions(CheckpointOptions):
    """Which prior to use, and where to write."""

    checkpoint: Path | None = option(
        None, f"a prior, a run folder or a checkpoint (default: the shipped prior, {SHIPPED})"
    )
    image_id: int | None = option(None, "take only this one of the images, counted from 1", least=1)

    @property
    def source(self) -> Path:
        """The prior, run folder or checkpoint that the flags name, or else the shipped prior."""
        return LOADER.chosen(self.checkpoint or self.run_dir)

    def folder(self, name: str) -> Path:
        """--output, or else a folder of this name in the run's folder, or else in the current one."""
        return self.output or (self.source if self.source.is_dir() else Path()) / name


def chosen(cfg: ModelOptions, items: Sequence[Any]) -> Sequence[Any]:
    """All the items, or only the one that --image-id names."""
    if cfg.image_id is None:
        return items
    if cfg.image_id > len(items):
        raise InputError(f"--image-id {cfg.image_id}: there are only {len(items)}")
    return items[cfg.image_id - 1 : cfg.image_id]


@dataclass(frozen=True, kw_only=True)
class EncoderOptions(Blocks, ModelOptions):
    """How hard the encoder tries."""

    effort: EffortName | None = option(
        None, "each works about 4 times as long as the one before (default: normal; with --tune psnr, high)"
    )
    tune: TuneName | None = option(None, "what to be best at (default: eye, but psnr for --psnr and for 16 bits)")
    frame: int | None = option(None, "the page or frame to take of a file that has several, counted from 1", least=1)
    as_rgb: bool = option(False, "code any picture as 8-bit sRGB over white, with no metadata")
    fit_steps: int | None = option(None, "steps of fitting an image's posterior (default: by --effort)", least=1)
    count: int | None = option(None, "images to take, from the first on (default: all)", least=1)
    batch_size: int = option(64, "most small images that a rank fits at a time", least=1)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option("fp32", "precision of the fitting; decoding is exact")

    # The latent model's
    side_steps: int | None = option(None, "steps of fitting the latent model's side latents", least=0)
    beam: int | None = option(
        None, "beam width of the latent model's search; wider is slower and slightly better", least=1, most=4096
    )

    # COMBINER's
    refine_steps: int | None = option(None, "steps of fitting after each of COMBINER's blocks is coded", least=0)
    lr: float | None = option(None, "learning rate of COMBINER's posteriors (default: as in training)", least=0)
    adjust_every: int | None = option(
        None, "steps between changes of the beta of COMBINER's blocks (default: 5)", least=1
    )
    adjust_most: float | None = option(None, "largest factor by which a block's beta changes (default: 1.05)", least=1)
    slack: float | None = option(None, "bits by which a block may miss its budget unadjusted (default: 0)", least=0)
    a_star: bool = option(False, "COMBINER's A* coding, as in the paper: a true sample, not the likeliest candidate")

    @property
    def chosen_effort(self) -> EffortName:
        """A comparison for a paper has time to spare."""
        return self.effort or ("high" if self.tune == "psnr" else "normal")


@dataclass(frozen=True, kw_only=True)
class EncodeConfig(EncoderOptions):
    """The flags of `encode`."""

    MAIN_FLAGS = "quality bpp bytes tune strip output checkpoint"

    output: Path | None = option(
        None, "a folder, or one image's .inr file (default: encoded/, here or in the run's folder)"
    )
    inputs: tuple[Path, ...] = inputs("images, sounds or arrays, or folders of them")
    bytes: int | None = option(None, "exact size of each file, in bytes, instead of a quality", unsets="bpp")
    bpp: float | None = option(None, "bits per pixel or sample of each whole file, instead of --bytes", unsets="bytes")
    psnr: float | None = option(None, "the PSNR to reach, in dB, instead of a size; it takes a few encodings", least=5)
    quality: int | None = option(
        None,
        f"from 0 to 100 (default: {USUAL_QUALITY}; other priors than a context one have a rate instead)",
        least=0,
        most=100,
    )
    strip: bool = option(False, "leave out EXIF and XMP, with any date and location")
    shard: str = option("0/1", "I/N takes only every Nth image, from the Ith; in a job array, {task}/{tasks}")


@dataclass(frozen=True, kw_only=True)
class DecodeConfig(ModelOptions, OnCpu):
    """The flags of `decode`."""

    MAIN_FLAGS = "output checkpoint"
    IDLE_FLAGS = "colour_profiles image_bits"

    output: Path | None = option(
        None, "a folder, or one .png, .wav or .npy file (default: decoded/, here or in the run's folder)"
    )
    inputs: tuple[Path, ...] = inputs(
        ".inr files, or folders of them. With no --checkpoint, the shipped prior and those beside them are tried"
    )


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(EncoderOptions):
    """The flags of `evaluate`."""

    MAIN_FLAGS = "checkpoint data_dir bpp count output"

    data_dir: Path | None = option(None, "images to score: their test split, else all (default: the run's data)")
    bytes: tuple[int, ...] | None = option(None, "file sizes to score at (default: by the prior's rate)", unsets="bpp")
    bpp: tuple[float, ...] | None = option(None, "bits per pixel to score at, instead of --bytes", unsets="bytes")
    quality: tuple[int, ...] | None = option(
        None, "a context prior's qualities to score at, instead of sizes, as papers do", least=0, most=100
    )
    published: Path | None = option(
        None, "published curves to plot: a file of CompressAI's or Cool-Chic's, or a folder"
    )
    beside: Path | None = option(None, "another prior or run, to score at the same sizes")
    avif_speed: int = option(3, "AVIF's speed; 6 is five times as fast as 3, and a little worse", least=0, most=10)
