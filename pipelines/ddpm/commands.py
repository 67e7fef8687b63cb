"""What the other commands of train_ddpm.py are made of: each one's flags, and the function that does its work."""

from pipelines.ddpm.evaluate import write_scores
from pipelines.ddpm.export import write_export
from pipelines.ddpm.options import EvaluateConfig, ExportConfig, SampleConfig
from pipelines.ddpm.original import OLD_FLAGS
from pipelines.ddpm.sample import write_samples

__all__ = [
    "OLD_FLAGS",
    "EvaluateConfig",
    "ExportConfig",
    "SampleConfig",
    "write_export",
    "write_samples",
    "write_scores",
]
