"""The other commands of examples/train_flow.py: the diffusion pipeline's, without the flags that only a DDPM has."""

from dataclasses import dataclass
from typing import Literal

from common.config import option
from pipelines.ddpm import options
from pipelines.ddpm.commands import write_export, write_samples, write_scores

__all__ = ["EvaluateConfig", "ExportConfig", "SampleConfig", "write_export", "write_samples", "write_scores"]

CHECKPOINT = "a run folder, checkpoint or export"
DDPM_FLAGS = "variance sampler spacing eta"


@dataclass(frozen=True, kw_only=True)
class SampleConfig(options.SampleConfig):
    """The flags of `sample`."""

    MAIN_FLAGS = "checkpoint count label guidance output seed"
    IDLE_FLAGS = f"""{DDPM_FLAGS} image_size image_width image image2 image_idx1 image_idx2 mask points rows
        interpolate_at shared_noise"""

    checkpoint: str | None = option(None, CHECKPOINT)
    mode: Literal["normal", "denoising_process"] = option(
        "normal", "normal draws images; the other animates their grid"
    )
    sample_steps: int | None = option(None, "steps of the sampler (default: the run's own)", least=1)


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(options.EvaluateConfig):
    """The flags of `evaluate`."""

    MAIN_FLAGS = "checkpoint guidance sample_steps ema_length count features"
    IDLE_FLAGS = f"{DDPM_FLAGS} only bound_steps"

    checkpoint: str | None = option(None, CHECKPOINT)


@dataclass(frozen=True, kw_only=True)
class ExportConfig(options.ExportConfig):
    """The flags of `export`."""

    MAIN_FLAGS = "checkpoint ema_length output"
    IDLE_FLAGS = "variance format image_size image_width"

    checkpoint: str | None = option(None, CHECKPOINT)
    format: Literal["safetensors"] = "safetensors"
