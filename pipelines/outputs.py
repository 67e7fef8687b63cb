"""Claiming the files of an `evaluate` command, which every pipeline names alike."""

from collections.abc import Mapping
from pathlib import Path

from common.config import Options
from common.outputs import claim
from common.runtime.output_records import Sources
from common.world import World


def claim_report(
    output: Path, sources: Sources, cfg: Options, world: World, more_files: Mapping[Path, Sources] | None = None
) -> None:
    """Claim eval.json, report.png and `more_files`. `sources` are the model and the data."""
    plan = {output / "eval.json": sources, output / "report.png": sources, **(more_files or {})}
    claim(plan, cfg, world)
