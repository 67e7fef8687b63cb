"""The flags that say what the data is, and those of each command but `train`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from common.config import OnCpu, Options, inputs, option
from common.errors import InputError
from data.depth_maps import Kind
from data.gvs.classes import MOST_CLASSES
from data.gvs.dataset import DataSpec
from data.gvs.layouts import CARLA_BASELINE
from data.gvs.legends import LEGENDS
from data.gvs.poses import MOST_FRAMES
from pipelines.options import CheckpointOptions

SHIPPED = "towns-v2"
OTHER_CLASSES = "the maps' classes, if their ids or colours differ from the training data's: a known set or a file"


@dataclass(frozen=True, kw_only=True)
class Data(Options, DataSpec):
    """Which scenes there are, and the size that the networks see them at."""

    data_dir: Path | None = option(None, "CARLA, Cityscapes, Virtual KITTI 2, or label maps and photos", free=True)
    dataset: Literal["auto", "carla", "cityscapes", "vkitti", "folders"] = option(
        "auto", "layout of --data-dir", free=True
    )
    builtin_scenes: int = option(0, "made-up streets to train on if there is no --data-dir", least=0, most=10**6)
    scenery: Literal["blocks", "town", "drives"] = option(
        "blocks", "made-up streets: boxes and balls; a town with windows and wheels; or that town by many cameras"
    )
    test_scenes: int = option(60, "made-up streets to test on", least=1, most=10**5)
    val_scenes: int = option(24, "scenes to hold out of training for validation; at most a fifth", least=0)
    classes: str | None = option(
        None, "the classes: carla, cityscapes, camvid, or a file of `name r g b [ids]` lines", free=True
    )
    train_ids: bool = option(False, "label files number the classes by their place, as Cityscapes' train ids do")
    num_classes: int | None = option(None, "number of classes (default: the data's)", least=2, most=MOST_CLASSES)
    height: int = option(256, "rows that maps and photos are resized to", least=8, most=2048)
    width: int = option(256, "columns that maps and photos are resized to", least=8, most=2048)
    cache_dir: Path | None = option(
        None, "folder for made-up streets and resized frames (default: ~/.cache/quintet)", free=True
    )


@dataclass(frozen=True, kw_only=True)
class PrepareConfig(Data, OnCpu):
    """The flags of `prepare`."""

    MAIN_FLAGS = "data_dir builtin_scenes scenery"
    IDLE_FLAGS = "colour_profiles image_bits made_by"

    builtin_scenes: int = option(600, "made-up streets to train on", least=1, most=10**6)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(CheckpointOptions):
    """Which model to use, and where to write."""

    IDLE_FLAGS = "compile"

    checkpoint: Path | None = option(
        None, f"a run folder, a checkpoint, an export, or the authors' gvsnet_model.pt (default: {SHIPPED})"
    )


@dataclass(frozen=True, kw_only=True)
class RenderConfig(ModelOptions):
    """The flags of `render`."""

    MAIN_FLAGS = "output depth photo style_seed path glb checkpoint"

    output: Path | None = option(None, "folder to write to (default: rendered/, here or in the run's folder)")
    maps: tuple[Path, ...] = inputs("label maps of any size, photos with a --depth, or folders of either")
    data_dir: Path | None = option(None, "a folder of label maps, used if there is no INPUT")
    classes: str | None = option(None, f"what the maps' ids mean: {', '.join(LEGENDS)}, or a file of classes")
    train_ids: bool = option(False, "label files number the classes by their place, as Cityscapes' train ids do")
    fov: float | None = option(
        None, "degrees that the input spans from left to right (default: its set's; a photo's, 60)", least=5, most=160
    )
    photo: Path | None = option(None, "move this photo of the map, rather than paint one; or a folder of photos")
    depth: Path | None = option(None, "INPUT is a photo, and this its depth map (PNG, PFM or npy); or a folder of maps")
    depth_kind: Kind | None = option(
        None, "depth: larger is farther; disparity: larger is nearer (default: disparity if the name has disp)"
    )
    depth_scale: float | None = option(
        None,
        "metres, or pixels of disparity, per unit of --depth (default: 1; for 16 bits, 0.001 or 1/256)",
        least=1e-9,
    )
    baseline: float = option(CARLA_BASELINE, "metres between the cameras that a disparity is for", least=1e-6, most=1e6)
    style: tuple[Path, ...] = option((), "a photo to take the style from (default: the map's own, else daylight)")
    style_seed: tuple[int, ...] = option((), "seed of a random style; two styles of either kind are blended")
    blend: float = option(0.5, "share of the second style in a blend", least=0, most=1)
    path: str = option("circle", "the camera's path: lateral, circle, forward, or a pose file")
    columns: str | None = option(
        None, "a pose file's x,y,z, then yaw,pitch,roll or qx,qy,qz,qw: names, or numbers from 1"
    )
    amplitude: float | None = option(
        None, "metres that a named path goes (default: 0.25; forward, 1.5; or by --depth)", least=-1000, most=1000
    )
    frames: int | None = option(None, "frames of a named path (default: 10; lateral, 18)", least=1, most=MOST_FRAMES)
    size: tuple[int, ...] = option((), "rows and columns of the frames (default: the map's)", least=1, most=8192)
    glb: bool = option(False, "also write each scene as scene.glb: textured planes, which a glTF viewer can orbit")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.style) + len(self.style_seed) > 2 or len(self.size) not in (0, 2):
            raise InputError("give at most two styles, and --size as rows and columns")
        if self.depth and (self.photo or self.classes or self.train_ids):
            raise InputError("--depth moves a photo by itself, so it takes no --photo, --classes or --train-ids")
        if (self.depth or self.photo) and (self.style or self.style_seed):
            raise InputError("a photo keeps its own colours, so --depth and --photo take no style")
        if (self.depth_kind or self.depth_scale) and not self.depth:
            raise InputError("--depth-kind and --depth-scale describe a --depth map: give one")


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(ModelOptions):
    """The flags of `evaluate`."""

    MAIN_FLAGS = "checkpoint data_dir count output"

    data_dir: Path | None = option(None, "scenes to score (default: the data that the model was trained on)")
    classes: str | None = option(None, OTHER_CLASSES)
    train_ids: bool = option(False, "label files number the classes by their place, as Cityscapes' train ids do")
    split: Literal["test", "val"] = option("test", "which scenes to score; tune on val")
    count: int | None = option(None, "scenes to score, taken evenly from the split (default: all)", least=1)
    features: str | None = option("auto", "a timm network for the Frechet distance; auto is ResNet-18 if downloaded")
    feature_weights: Path | None = option(None, "weights file of the --features network, instead of the hub's")
