"""The scripts that the conformance suite checks. A script joins with one line here; `./run conform` checks a copy.

Its `smoke` preset must run at least 20 steps of a global batch of at least 12, log every step, save every 5 and use no
dropout.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from tests.jobs import ROOT
from tests.samples import write_meshes, write_photos, write_street_scenes


@dataclass(frozen=True)
class Script:
    file: str
    two_validation_items: str  # flags
    write_data: Callable = write_photos  # (folder, seed=) fills a --data-dir
    heavy_operation: str = "convolution"  # which mixed precision must run in bf16
    has_loader: bool = True  # whether --workers starts processes
    scoring: str = ""  # flags that keep `evaluate` short
    preset: str = "smoke"
    # Whether its gradient jumps when rounding moves an input of ReLU, abs or max across the kink. Most seeds meet no
    # such jump, but which do depends on the processor. Only a stage's first step is then held to 1e-5 across ranks.
    kinked: bool = False
    later_stage: str = ""  # flags that make a run start with its second stage

    def __str__(self):
        return f"{self.path.stem}-{self.preset}".removesuffix("-smoke")

    @property
    def path(self):
        return ROOT / self.file  # which may be absolute


QUICKLY = "--fit-steps 5 --refine-steps 0 --count 4"
SCRIPTS = [
    Script("train_ddpm.py", two_validation_items="--val-images 2"),
    Script("train_holo.py", two_validation_items="--val-images 2"),
    Script(
        "run_inr_compress.py",
        two_validation_items="--val-images 2",
        heavy_operation="bmm",
        has_loader=False,
        scoring=QUICKLY,
    ),
    Script(
        "run_inr_compress.py", "--val-images 2", scoring="--effort fast --count 4", preset="latent-smoke", kinked=True
    ),
    GIFS := Script(
        "train_gifs.py",
        "--n-val 2",
        write_meshes,
        "addmm",
        scoring="--resolution 24 --score-samples 2000",
        kinked=True,
    ),
    GVS := Script(
        "train_gvs.py",
        "--val-scenes 2",
        write_street_scenes,
        scoring="--features none",
        later_stage="--sun-steps 0",
        kinked=True,
    ),
]
# A script's other networks go through the same loop, so they take only the tests marked each_network.
OTHER_NETWORKS = [replace(GIFS, preset="grid-smoke", heavy_operation="convolution"), replace(GVS, preset="spade-smoke")]


@cache
def copy_at(path):
    """A user's script, described like the one that it shares the most lines with."""
    lines = set(path.read_text().splitlines())
    nearest = max(SCRIPTS, key=lambda script: len(lines & set(script.path.read_text().splitlines())))
    return replace(nearest, file=str(path.absolute()))
