"""What the other commands of train_holo.py are made of: each one's flags, and the function that does its work."""

from common.world import World
from pipelines.holo.bench.calibrate import fit_bench
from pipelines.holo.bench.options import CalibrateConfig, PatternsConfig, SimulateConfig
from pipelines.holo.bench.patterns import write_patterns
from pipelines.holo.bench.simulate import write_simulation
from pipelines.holo.evaluate import write_scores
from pipelines.holo.generate import write_holograms
from pipelines.holo.model import load_model
from pipelines.holo.options import EvaluateConfig, GenerateConfig, ReconstructConfig
from pipelines.holo.original import OLD_FLAGS
from pipelines.holo.reconstruct import write_reconstructions
from pipelines.loading import Parts, export_model
from pipelines.options import ExportConfig

__all__ = [
    "OLD_FLAGS",
    "CalibrateConfig",
    "EvaluateConfig",
    "ExportConfig",
    "GenerateConfig",
    "PatternsConfig",
    "ReconstructConfig",
    "SimulateConfig",
    "fit_bench",
    "write_export",
    "write_holograms",
    "write_patterns",
    "write_reconstructions",
    "write_scores",
    "write_simulation",
]


def write_export(cfg: ExportConfig, world: World, parts: Parts) -> None:
    """Write a run's network alone, as model.safetensors."""
    export_model(load_model, cfg, world, parts)
