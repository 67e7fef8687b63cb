"""The flags that say what the data is, which every command takes, and those of each command but `train`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from common.config import OnCpu, Options, inputs, option
from common.errors import InputError
from data.gifs.dataset import DataSpec
from models.gifs.clouds import suited_cube, suited_resolution
from models.gifs.extraction import Extraction
from models.gifs.grid_net import GridArchitecture
from models.gifs.lattice import MOST_RESOLUTION, SIDE
from models.gifs.network import PairNet
from models.gifs.scan_net import ScanArchitecture
from pipelines.options import CheckpointOptions

SHIPPED = "scans-v2"


def is_local(net: Any) -> bool:
    """Whether surface is looked for only near points, in tiles: with the scan network, unless it has your `field`."""
    return isinstance(net.arch, ScanArchitecture) and type(net).field is PairNet.field


@dataclass(frozen=True, kw_only=True)
class Data(Options, DataSpec):
    """Which shapes there are, and how they are split and prepared."""

    IDLE_FLAGS = "colour_profiles image_bits"

    data_dir: Path | None = option(None, "a folder of meshes, or of shapes that the original prepared", free=True)
    builtin_shapes: int = option(0, "made-up shapes to train on if there is no --data-dir", least=0, most=10**5)
    builtin_parts: float = option(0.0, "share of those shapes that are closed, machined parts", least=0, most=1)
    hard_clouds: bool = option(False, "let the scan network also learn from sparse, uneven and very noisy clouds")
    input_data_glob: str | None = option(None, "pattern of the meshes in --data-dir, such as /*/model.obj", free=True)
    prepared_dir: Path | None = option(
        None, "folder for the prepared files (default: `prepare` uses --data-dir, and training --cache-dir)", free=True
    )
    split_file: Path | None = option(None, "an .npz of train, val and test; prepare writes it if need be", free=True)
    class_folders: str | None = option(None, "pattern of folders to split one by one, such as /*/", free=True)
    r_val: float = option(0.1, "share of the shapes to validate on", least=0, most=1)
    r_test: float = option(0.2, "share of the shapes to test on", least=0, most=1)
    n_val: int | None = option(None, "number of shapes to validate on, instead of --r-val", least=0)
    n_test: int | None = option(None, "number of shapes to test on, instead of --r-test", least=0)
    num_points: int = option(10_000, "points in a shape's input cloud", least=100, most=10**6)
    pairs: int = option(100_000, "labelled pairs to prepare for each shape", least=100, most=10**7)
    input_res: int = option(256, "voxels along a side of the grid encoder's input", least=2, most=1024)
    bb_min: float = option(-0.5, "coordinate of the first voxel's centre, on each axis")
    bb_max: float = option(0.5, "coordinate of the last voxel's centre, on each axis")
    num_cpus: int = option(-1, "processes that prepare data on each rank; -1 is one a core", least=-1, free=True)
    cache_dir: Path | None = option(None, "folder for prepared shapes and cubes (default: ~/.cache/quintet)", free=True)


@dataclass(frozen=True, kw_only=True)
class PrepareConfig(Data, OnCpu):
    """The flags of `prepare`."""

    MAIN_FLAGS = "data_dir prepared_dir num_chunks current_chunk"
    IDLE_FLAGS = "run_dir made_by"

    run_dir: Path | None = option(None, "accepted and not used, since a training config may name it")
    num_chunks: int = option(1, "number of jobs that share the shapes", least=1)
    current_chunk: int = option(0, "which of the --num-chunks jobs this is, counted from 0", least=0)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(CheckpointOptions, Data):
    """Which model to use, and how to extract its meshes."""

    IDLE_FLAGS = "compile"

    checkpoint: Path | None = option(
        None, f"a run folder, a checkpoint, an export or the original's .tar (default: {SHIPPED})"
    )
    resolution: int | None = option(
        None, "cubes along 1.2 times the cloud's longest side (default: by its spacing)", least=12, most=MOST_RESOLUTION
    )
    agreement: bool = option(True, "make neighbouring cubes agree; --no-agreement labels each alone, as in the paper")
    clean: bool = option(True, "drop tiny pieces, close small holes, and trim and smooth rims")
    refine: int = option(0, "steps that move the mesh towards distance 0", least=0, most=1000)
    split: Literal["train", "val", "test", "all"] | None = option(
        None, "which shapes of the data to take (default: test; all of a new --data-dir)"
    )
    count: int | None = option(None, "shapes to take, from the split's first on (default: all)", least=1)

    def extraction(self, net: Any, cloud: np.ndarray) -> Extraction:
        """The extractor's settings for this network and cloud."""
        resolution: float
        if self.resolution is not None:
            resolution = self.resolution
        elif is_local(net):
            resolution = SIDE / suited_cube(cloud)
        else:
            resolution = 120 if isinstance(net.arch, GridArchitecture) else suited_resolution(cloud)
        return Extraction(resolution, net.reach, self.agreement, self.clean, self.refine)


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(ModelOptions):
    """The flags of `generate`."""

    MAIN_FLAGS = "output format watertight triangles cube_size columns checkpoint"

    output: Path | None = option(
        None, "a folder, or one cloud's mesh file (default: generated/, here or in the run's folder)"
    )
    clouds: tuple[Path, ...] = inputs(
        ".pcd, .las, .laz, .e57, .ply, .xyz, .csv, .npy or .npz files, or folders (default: the test split)"
    )
    columns: str | None = option(None, "a table's x, y and z, as names or numbers from 1, such as 2,3,4")
    classes: str | None = option(None, "the classes of a LAS file to take, as names or numbers, such as ground,6")
    format: Literal["obj", "ply", "glb", "stl"] = option("obj", "file format of the meshes; ply is smaller and faster")
    watertight: bool = option(False, "make a closed solid, as for printing, and print its volume and area")
    triangles: int | None = option(None, "simplify each mesh to about this many triangles", least=4)
    cube_size: float | None = option(
        None, "side of a cube in the scan's units (default: by its spacing)", least=1e-12, unsets="resolution"
    )
    max_gap: float | None = option(
        None, "keep only surface this near to a point, in the scan's units (default: bridge gaps)", least=1e-12
    )
    up: Literal["y", "z"] | None = option(
        None, "the scan's axis that points up, for the preview and a GLB (default: a guess)"
    )
    keep_strays: bool = option(False, "keep points that lie far from all their neighbours")
    outliers: float | None = option(
        None, "a stricter rule for strays, for even clouds: neighbours this many times as far as usual; try 2", least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.watertight and self.max_gap is not None:
            raise InputError("--watertight closes the gaps that --max-gap would open: give one of the two")


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(ModelOptions):
    """The flags of `evaluate`."""

    MAIN_FLAGS = "checkpoint data_dir count output"

    score_samples: int = option(
        100_000, "points sampled from each surface to score it; more lower the floor", least=100, most=10**7
    )
