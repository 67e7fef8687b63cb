"""GIFS (Ye et al. 2022): turn a point cloud into a mesh that may be open, or have layers inside.

    python train_gifs.py --config demo                      # minutes on a CPU; the same command resumes
    python train_gifs.py generate scan.ply                  # with the demo's model, unless given --checkpoint
    python train_gifs.py --config demo --data-dir meshes --run-dir runs/mine
    python train_gifs.py prepare --config shapenet-cars --data-dir 02958343 --num-chunks 20 --current-chunk 0
    python train_gifs.py --config shapenet-cars --data-dir 02958343   # a rank per GPU; also under torchrun and srun
    python train_gifs.py evaluate --checkpoint runs/shapenet-cars/gifs

A network tells whether a surface lies between two points (the flag), and how far one point is from it. The manual is
docs/gifs.md.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.checkpoint_file import run_checkpoints
from common.checkpoints import Checkpoints
from common.cli import parse
from common.config import Options, RunConfig, inputs, option
from common.errors import InputError, warn
from common.files import make_folder, write_json
from common.guard import StepGuard
from common.launch import launch
from common.loader import Batch, Draw, batches
from common.logger import Logger, read_metrics
from common.seeding import generator, seed_torch
from common.world import World, data_parallel, micro_batches
from data.gifs import original
from data.gifs.batches import Samples, TrainingData, load_training_data, turned
from data.gifs.dataset import SPLITS, Data, describe, prepare_shapes, split_shapes, without, write_split
from data.gifs.model_files import Model, Net, encoder_of, load_model, model_facts, original_checkpoints
from data.gifs.preview import draw_cloud, draw_mesh
from data.gifs.report import SHOWN, score_table, summary, write_report
from data.gifs.scans import Scan, check_outputs, list_clouds, read_scan, stem_of, write_result
from data.gifs.shapes import Shape
from data.images import write_image
from data.inputs import find_inputs, unique_stems
from data.pictures import grid
from models.gifs.clouds import spacing, suited_resolution, thinned
from models.gifs.extraction import CLAMP, Extraction, extract
from models.gifs.grid_net import GridArchitecture, GridNet
from models.gifs.lattice import Lattice
from models.gifs.nearest_net import NearestArchitecture, NearestNet
from models.gifs.neighbourhoods import Neighbourhood
from models.gifs.network import Prediction
from models.gifs.scores import score_cloud, score_mesh
from models.gifs.surface import Mesh
from models.gifs.topology import oriented, welded

# ----------------------------------------------------------------------------------------------------------------------
# Training


@dataclass(frozen=True, kw_only=True)
class Config(Data, RunConfig):
    # Model
    checkpoint: Path | None = option(None, "start from this model; its network replaces the one set here")
    encoder: Literal["grid", "nearest"] = option("grid", "the paper's 3D CNN, or a small net on the nearest points")
    widths: tuple[int, ...] | None = option(
        None, "of the grid's stages; or of a neighbour and a point", least=1, most=4096
    )
    hidden: int | None = option(None, "units of the heads (default: 256 for grid, 48 for nearest)", least=1, most=4096)
    heads: Literal["sound", "relu"] = option("sound", "grid: relu is the original's heads and loss, which can die")
    voxels: Literal["occupancy", "splat"] = option("occupancy", "grid: a splat shares each point among eight voxels")
    # Samples
    global_batch: int = option(4, "shapes per step over all ranks", least=1, most=2**20, unsets="batch_per_rank")
    samples: int = option(50_000, "pairs (grid) or cubes (nearest) of each shape in a step", least=1, most=10**7)
    cubes: int = option(250_000, "nearest: labelled cubes over all shapes, at 2 kB each", least=1, most=10**8)
    augment: bool = option(False, "grid: turn and mirror each shape at random")
    # Optimiser
    epochs: float | None = option(1500, "passes over the shapes, instead of --steps", least=1e-6, free=True)
    optimizer: Literal["adam", "adadelta", "rmsprop"] = option("adam", "the last two make a GPU wait in each step")
    lr: float = option(1e-4, "learning rate", least=0)
    lr_decay: Literal["constant", "linear"] = option("constant", "linear warms up for 1% and falls over the last 70%")
    beta2: float = option(0.999, "Adam's second decay rate", least=0, most=0.999999)
    clip: float = option(0.0, "largest gradient norm; 0 does not clip", least=0)
    distance_weight: float = option(10.0, "of the distance loss beside the flag loss", least=0)
    val_meshes: int = option(2, "shapes to mesh and score in a validation; 0 only previews one", least=0, free=True)
    val_resolution: int = option(120, "of those meshes", least=12, most=1024, free=True)


# fmt: off
SMOKE = {
    "builtin_shapes": 12, "n_val": 4, "n_test": 3, "num_points": 500, "steps": 20, "global_batch": 12, "lr": 3e-3,
    "val_meshes": 0, "val_resolution": 16, "log_every": 1, "eval_every": 10, "save_every": 5,
}
CPU = {"lr_decay": "linear", "beta2": 0.99, "clip": 1, "procs": 1, "log_every": 100}
PRESETS: dict[str, Mapping[str, Any]] = {
    "smoke": SMOKE | {"encoder": "nearest", "widths": (8, 16), "hidden": 16, "cubes": 600, "samples": 8},
    "demo": CPU | {
        "builtin_shapes": 1000, "encoder": "nearest", "steps": 10_000, "global_batch": 32, "samples": 3, "lr": 6e-3,
        "val_meshes": 1, "eval_every": 5000, "save_every": 2000,
    },
    "grid-smoke": SMOKE | {"input_res": 8, "widths": (4, 8), "hidden": 16, "pairs": 500, "samples": 128},
    "grid-cpu": CPU | {
        "builtin_shapes": 150, "input_res": 48, "widths": (8, 16, 32), "hidden": 48, "voxels": "splat", "pairs": 20_000,
        "augment": True, "steps": 1000, "global_batch": 2, "samples": 2048, "lr": 5e-3, "distance_weight": 100,
        "val_meshes": 1, "eval_every": 500, "save_every": 500,
    },
    "shapenet-cars": {"input_data_glob": "/*/model.obj", "batch_per_rank": 2},
}

# jianglongye/gifs's spellings. Its four commands share one set of flags. None: accepted, and ignored with a warning.
UNUSED = dict.fromkeys(["sample_std_dev", "sample_ratio", "num_sample_points_generation"])
TRAINING = {
    "batch_size": "batch_per_rank", "num_epochs": "epochs", "num_sample_points_training": "samples",
    "use_wandb": "wandb",
}
CHUNKS = dict.fromkeys(["num_chunks", "current_chunk"])
NOT_TRAINING = UNUSED | dict.fromkeys([*TRAINING, "lr", "optimizer"]) | {"exp_name": "exp_name"}
OLD_FLAGS: dict[str, Mapping[str, str | None]] = {
    "train": UNUSED | CHUNKS | TRAINING | {"exp_name": "exp_name"},
    "prepare": NOT_TRAINING, "generate": NOT_TRAINING | CHUNKS, "evaluate": NOT_TRAINING | CHUNKS,
}
# fmt: on


def learning_rate(cfg: Config, step: int) -> float:
    progress = (step - 0.5) / cfg.steps
    return cfg.lr * min(progress / 0.01, 1, (1 - progress) / 0.7) if cfg.lr_decay == "linear" else cfg.lr


def make_optimizer(net: Net, cfg: Config) -> torch.optim.Optimizer:
    if cfg.optimizer == "adam":
        return torch.optim.Adam(net.parameters(), betas=(0.9, cfg.beta2), fused=True)
    if cfg.optimizer == "rmsprop":
        return torch.optim.RMSprop(net.parameters(), momentum=0.9)
    return torch.optim.Adadelta(net.parameters())


def training_batch(draw: Draw, samples: Samples, cfg: Config) -> Batch:
    """Each shape has its own generator, so any split over ranks sees the same."""
    context, points, *truth = samples.batch(draw.items.tolist(), draw.rngs, cfg.samples)
    if cfg.augment and cfg.encoder == "grid":  # the nearest encoder would see no difference
        context, points = turned(context, points, draw.rngs)
    return context, points, *truth


def shape_losses(prediction: Prediction, batch: Batch, cfg: Config) -> Tensor:
    """The flag loss plus the weighted distance loss of each shape: (B,)."""
    (flags, u), (context, _, d, labels) = prediction, batch  # (B, G, pairs) and (B, G, n)
    if cfg.encoder == "grid" and cfg.heads == "relu":  # the paper's
        of_flags, of_distances = (flags - labels).abs(), (u.clamp(max=CLAMP) - d.clamp(max=CLAMP)).abs()
    else:
        of_flags = F.binary_cross_entropy_with_logits(flags, labels, reduction="none")
        if cfg.encoder == "nearest":
            of_distances = (u - d).abs() / Neighbourhood.of(context).size.squeeze(-1)
        else:  # as the paper's, but a u that is wrongly above the clamp still has a gradient
            of_distances = torch.where(d < CLAMP, (u - d).abs(), (CLAMP - u).relu())
    return of_flags.mean((1, 2)) + cfg.distance_weight * of_distances.mean((1, 2))


def train(cfg: Config, world: World) -> None:
    """Train a network, or go on training it. What is not prepared yet is prepared first."""
    cfg, data, net = prepare_training(cfg, world)
    size = f"{cfg.encoder} encoder, {sum(map(torch.numel, net.parameters())):,} parameters"
    world.print(f"{describe(data.splits)}\n{size}, {cfg.steps:,} steps of {cfg.global_batch}, {world}: {cfg.run_dir}")
    if cfg.dry_run:
        return

    optimizer = make_optimizer(net.to(world.device), cfg)
    guard, log = StepGuard(optimizer, cfg, world), Logger(cfg, world)
    facts = {"checksum": data.checksum} | model_facts(net)
    checkpoints = Checkpoints(cfg, world, facts, net=net, optimizer=optimizer, guard=guard, log=log)
    done = checkpoints.resume()
    if done >= cfg.steps:
        return

    example = data.train.batch([0], [generator("example")], 2)[:2]
    model: Any = data_parallel(net, world, tuple(tensor.to(world.device) for tensor in example))
    model = torch.compile(model) if cfg.compile else model
    load = partial(training_batch, samples=data.train, cfg=cfg)

    with log.recording(done):
        for step, batch in batches(load, len(data.train.shapes), cfg, world, done):
            lr = optimizer.param_groups[0]["lr"] = learning_rate(cfg, step)
            loss = torch.zeros((), device=world.device)
            for part in micro_batches(model, batch, cfg.micro_batch):
                with world.autocast():  # through the wrapper, or the ranks drift apart
                    prediction = model(*part[:2])
                share = shape_losses(prediction, part, cfg).sum() * world.size / cfg.global_batch  # DDP takes the mean
                guard.scale(share).backward()
                loss += share.detach()
            grad_norm = guard.step(step, max_norm=cfg.clip)

            scores = {}
            if cfg.due(step, cfg.eval_every):
                preview = cfg.preview_path(step)
                scores = validate(net.eval(), data.val, cfg, world) | mesh_preview(net, data, cfg, preview, world)
                log.image(step, "samples", preview)
                net.train()
            log.add(step, loss=loss, grad_norm=grad_norm, lr=lr, **scores)
            checkpoints.save_if_due(step, score=scores.get("val_loss"))


def prepare_training(cfg: Config, world: World) -> tuple[Config, TrainingData, Net]:
    """Build the untrained or pretrained network, settle what the config leaves open, and get the data ready."""
    seed_torch(cfg.seed, "weights")
    sizes: dict[str, Any] = {name: value for name in ("widths", "hidden") if (value := getattr(cfg, name))}
    net: Net
    if cfg.checkpoint or original_checkpoints(cfg.run_dir):  # once the run has saved, it no longer needs that model
        base = load_model(cfg.run_dir if run_checkpoints(cfg.run_dir) else cfg.checkpoint or cfg.run_dir, cfg)
        net = base.net.train().requires_grad_()
        if not run_checkpoints(cfg.run_dir):
            world.print(f"starting from {base.origin}")
    elif cfg.encoder == "grid":
        net = GridNet(
            GridArchitecture(cfg.input_res, heads=cfg.heads, voxels=cfg.voxels, box=cfg.recipe().box, **sizes)
        )
    else:
        net = NearestNet(NearestArchitecture(**sizes))
    settled = asdict(net.arch)
    settled |= dict(zip(("bb_min", "bb_max"), settled.pop("box", ()), strict=False))
    cfg = replace(cfg, encoder=encoder_of(net), **settled)  # type: ignore[arg-type]
    sized = cfg.resolved(1, world.size)  # a batch that does not fit is refused before the data is prepared
    if cfg.encoder == "grid":
        sized.require_equal_passes(world.size)
    data = load_training_data(cfg, cfg.cubes if cfg.encoder == "nearest" else None, world, cfg.dry_run)
    return cfg.resolved(len(data.train.shapes), world.size), data, net


@torch.no_grad()
def validate(net: Net, samples: Samples, cfg: Config, world: World) -> dict[str, float]:
    """On the same samples every time, and each held-out shape once."""

    def measure(indices: range) -> list[float]:
        drawn = samples.fixed(indices.start, generator("validation", indices.start), cfg.samples)
        batch = tuple(tensor.to(world.device) for tensor in drawn)
        with world.autocast():
            prediction = net(*batch[:2])
        right = (net.chance(prediction.flags) > 0.5) == (batch[3] > 0.5)
        values = shape_losses(prediction, batch, cfg), right, *(output != 0 for output in prediction)
        return [value.double().mean().item() for value in values]

    if not samples.shapes:
        return {}
    loss, accuracy, *alive = map(mean, zip(*world.map(measure, len(samples.shapes), 1), strict=True))
    for head, share in zip(("flag", "distance"), alive, strict=True):
        if share < 0.05 and world.is_main:
            warn(f"the {head} head is dead: {1 - share:.0%} of its outputs are 0. Start again with --heads sound.")
    return {"val_loss": loss, "val_accuracy": accuracy}


def mesh_preview(net: Net, data: TrainingData, cfg: Config, path: Path, world: World) -> dict[str, float]:
    """Mesh the first held-out shapes, as `generate` would, and draw them beside their clouds."""
    shapes = (data.val.shapes or data.train.shapes)[: max(cfg.val_meshes, 1)]

    def work(indices: range) -> tuple[list[Tensor], float | None]:
        shape = shapes[indices.start]
        cloud = shape.cloud(cfg.num_points)
        mesh = mesh_of(net, cloud, Extraction(cfg.val_resolution, net.reach), world)
        scored = cfg.val_meshes and data.val.shapes and shape.has_mesh()
        size = min(2 * cfg.val_resolution, 256)
        pictures = [draw_cloud(cloud, size=size), draw_mesh(mesh, size=size)]
        return pictures, score_mesh(mesh, shape.mesh()[0])["chamfer"] if scored else None

    pictures, chamfers = zip(*world.map(work, len(shapes), 1), strict=True)
    if world.is_main:
        write_image(path, grid(torch.stack([picture for pair in pictures for picture in pair]), columns=2))
    return {} if None in chamfers else {"val_chamfer": mean(chamfers)}


@dataclass(frozen=True, kw_only=True)
class PrepareConfig(Data):
    run_dir: Path | None = option(None, "not used; a training config may name it")
    num_chunks: int = option(1, "share the shapes among this many jobs", least=1)
    current_chunk: int = option(0, "which of them this is, from 0", least=0)


def prepare(cfg: PrepareConfig, world: World) -> None:
    """Split a folder of meshes; normalise, sample and label each. The same command goes on where it stopped."""
    if cfg.current_chunk >= cfg.num_chunks:
        raise InputError(f"--current-chunk counts from 0, so it must be below --num-chunks {cfg.num_chunks}")
    splits, recipe = split_shapes(cfg, world.is_main), cfg.recipe()
    shapes = sorted({shape for split in splits.values() for shape in split}, key=lambda shape: f"{shape.name}/")
    mine = [shapes[index] for index in np.array_split(np.arange(len(shapes)), cfg.num_chunks)[cfg.current_chunk]]
    world.print(f"{describe(splits)}; this job prepares {len(mine):,}")
    if world.is_main and (empty := [split for split in SPLITS if not splits[split]]):
        warn(f"no shape is in {' or '.join(empty)}: see --n-val and --n-test")
    if cfg.dry_run:
        return

    left_out = prepare_shapes(mine, recipe, world, cfg.processes)
    if mine and len(left_out) == len(mine):
        raise InputError("none of the meshes could be prepared")
    if cfg.split_file and not cfg.split_file.exists() and world.is_main:
        write_split(cfg.split_file, without(splits, left_out))
    world.print(f"{len(mine) - len(left_out):,} shapes are ready{f', such as {mine[0].folder}' if mine else ''}")


# ----------------------------------------------------------------------------------------------------------------------
# Using a model

DEMO_RUN = Path("runs/demo/gifs")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Data):
    checkpoint: Path | None = option(None, f"a run folder, a checkpoint, or the original's .tar (default: {DEMO_RUN})")
    run_dir: Path | None = option(None, "stands in for --checkpoint")
    output: Path | None = option(None, "folder to write to (default: in the run's folder)")
    resolution: int | None = option(None, "cubes along a side (default: 120 to 160, by density)", least=12, most=1024)
    agreement: bool = option(True, "--no-agreement labels each cube by itself, as in the paper")
    clean: bool = option(True, "drop tiny pieces, close small holes, and trim and smooth rims")
    refine: int = option(0, "steps that move the mesh towards distance 0", least=0, most=1000)
    split: Literal["train", "val", "test", "all"] | None = option(None, "default: test; all of a new --data-dir")
    count: int | None = option(None, "take only the first so many shapes of the split", least=1)

    def extraction(self, net: Net, cloud: np.ndarray) -> Extraction:
        resolution = self.resolution or (suited_resolution(cloud) if isinstance(net, NearestNet) else 120)
        return Extraction(resolution, net.reach, self.agreement, self.clean, self.refine)


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(ModelOptions):
    clouds: tuple[Path, ...] = inputs(
        ".ply, .xyz, .csv, .npy or .npz files, or folders (default: the data's test split)"
    )
    format: Literal["obj", "ply"] = option("obj", "of the meshes")
    outliers: float | None = option(None, "drop points this many times lonelier than usual; try 2", least=1)


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(ModelOptions):
    score_samples: int = option(100_000, "of each surface; the floor falls as they rise", least=100, most=10**7)


def open_model(cfg: ModelOptions, world: World) -> Model:
    if not (cfg.checkpoint or cfg.run_dir or run_checkpoints(DEMO_RUN)):
        raise InputError("which model? Give --checkpoint, or first train the demo's: train_gifs.py --config demo")
    return load_model(cfg.checkpoint or cfg.run_dir or DEMO_RUN, cfg, world.device)


def mesh_of(net: Net, cloud: np.ndarray, how: Extraction, world: World) -> Mesh:
    """A cloud to a mesh, both in the unit frame."""
    step = Lattice(how.resolution).step
    if isinstance(net, NearestNet) and spacing(cloud) < 0.55 * step:  # it has not seen cubes that span many points
        cloud = thinned(cloud, step)
    return extract(net.field(cloud, world.autocast), how, cloud)


def chosen_shapes(cfg: ModelOptions, model: Model, world: World) -> tuple[list[Shape], Data]:
    """Of the data that the model was trained on, unless --data-dir is other data. Flags overrule its settings."""
    names = [spec.name for spec in fields(Data) if spec.name not in vars(Options())]
    known = {name: model.training[name] for name in names if name in model.training}
    new = cfg.data_dir and cfg.data_dir.resolve() != Path(known.get("data_dir") or "/").resolve()
    known = {name: value for name, value in known.items() if not new or name == "num_points"}
    data = Data(**known | {name: getattr(cfg, name) for name in names if getattr(cfg, name) != getattr(Data, name)})
    splits, split = split_shapes(data, world.is_main), cfg.split or ("all" if new and not cfg.split_file else "test")
    shapes = [shape for name in SPLITS if split in (name, "all") for shape in splits[name]][: cfg.count]
    if not shapes:
        raise InputError(f"no shape of {data.data_dir or 'the data'} is in {split}: see --split and --data-dir")
    return shapes, data


def each_shape(work: Callable[[int], Any], count: int, world: World) -> list[Any]:
    """The results of `work` over the ranks. A shape that cannot be read is listed, and stops no other."""

    def attempt(indices: range) -> Any:
        try:
            return work(indices.start)
        except InputError as error:
            return error

    results = world.map(attempt, count, 1, "meshes")
    errors = [result for result in results if isinstance(result, InputError)]
    if len(errors) == count:
        raise errors[0]
    for error in errors if world.is_main else ():
        warn(f"left out: {error}")
    return [result for result in results if not isinstance(result, InputError)]


def generate(cfg: GenerateConfig, world: World) -> None:
    """Turn point clouds into oriented meshes, each in its cloud's own frame and with a preview."""
    model = open_model(cfg, world)
    if cfg.clouds:
        files = find_inputs(cfg.clouds, list_clouds, "point clouds")
        if len(files) > 1 or cfg.dry_run:  # a bad file is refused before the work
            world.map(lambda indices: len(read_scan(files[indices.start], cfg.outliers).points), len(files), 1)
        stems = unique_stems(map(stem_of, files))
    else:
        shapes, data = chosen_shapes(cfg, model, world)
        stems = unique_stems(shape.stem for shape in shapes)
    output = cfg.output or (model.run_dir / "generated" if model.run_dir else Path("generated"))
    check_outputs(paths := [output / f"{stem}.{cfg.format}" for stem in stems])
    world.print(f"{len(paths):,} clouds by {model.origin}, {world}: {output}")
    if cfg.dry_run:
        return

    def work(index: int) -> None:
        if cfg.clouds:
            scan = read_scan(files[index], cfg.outliers)
        else:
            scan = Scan(shapes[index].cloud(data.num_points), shapes[index].frame())
        for remark in scan.remarks:
            warn(f"{files[index]}: {remark}")
        cloud = scan.points
        if isinstance(model.net, GridNet):  # it knows one density
            cloud = np.random.default_rng(cfg.seed).permutation(cloud)[
                : model.training.get("num_points", cfg.num_points)
            ]
        mesh = mesh_of(model.net, cloud, cfg.extraction(model.net, cloud), world)
        print(f"{paths[index]}: {write_result(paths[index], scan, mesh)}", flush=True)
        if not len(mesh.triangles):
            warn(f"{paths[index]} is empty: the model found no surface. Is it trained, and on clouds like this one?")

    each_shape(work, len(paths), world)


def evaluate(cfg: EvaluateConfig, world: World) -> None:
    """Score meshes against the truth, beside the input cloud and the floor that sampling sets."""
    model = open_model(cfg, world)
    shapes, data = chosen_shapes(cfg, model, world)
    output = cfg.output or model.run_dir or Path()
    world.print(f"{len(shapes):,} shapes by {model.origin}, {world}: {output / 'report.png'}")
    if cfg.dry_run:
        return

    def work(index: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
        truth, cloud = shapes[index].mesh()[0], shapes[index].cloud(data.num_points)
        how = cfg.extraction(model.net, cloud)
        mesh, against = mesh_of(model.net, cloud, how, world), (truth, cfg.score_samples, cfg.seed)
        item = {"shape": shapes[index].name, "extraction": asdict(how), "mesh": score_mesh(mesh, *against)}
        item |= {"input cloud": score_cloud(cloud, *against), "floor": score_mesh(truth, *against)}
        if index >= SHOWN:
            return item, {}
        wound = oriented(welded(truth))  # few files wind their triangles one way
        return item, {"input cloud": draw_cloud(cloud), "mesh": draw_mesh(mesh), "truth": draw_mesh(wound)}

    make_folder(output)
    items, panels = zip(*each_shape(work, len(shapes), world), strict=True)
    if not world.is_main:
        return
    settings = {"input_points": data.num_points, "samples": cfg.score_samples, "seed": cfg.seed}
    result = {"version": 1, "weights": model.origin, "settings": settings, **summary(items), "items": items}
    write_json(output / "eval.json", result)
    write_report(output / "report.png", result, panels, read_metrics(model.run_dir) if model.run_dir else [])
    print(score_table(result))


def main() -> None:
    launch(*parse([train, prepare, generate, evaluate], PRESETS, OLD_FLAGS, translate=original.translate))


if __name__ == "__main__":
    main()
