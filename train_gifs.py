"""GIFS (Ye et al. 2022): turn a point cloud into a mesh that may be open, or have layers inside.

    python train_gifs.py generate scan.laz                  # with the shipped model, unless given --checkpoint
    python train_gifs.py --config demo                      # minutes on a CPU; the same command resumes
    python train_gifs.py --config demo --data-dir meshes --run-dir runs/mine
    python train_gifs.py prepare --config shapenet-cars --data-dir cars   # ShapeNet's folder 02958343
    python train_gifs.py --config shapenet-cars --data-dir cars   # a rank per GPU; also under torchrun and srun
    python train_gifs.py evaluate --checkpoint runs/shapenet-cars/gifs
    python train_gifs.py export --checkpoint runs/shapenet-cars/gifs

GIFS is a General Implicit Function for Shapes. Given a cloud, a network answers two questions about query points: does
the surface lie between these two (the paper's crossing flag), and how far is this one from it? Neither needs an inside
and an outside. A mesh comes from asking both about the corners of small cubes.

--encoder chooses the network. `grid` is the paper's 3D CNN. `nearest` and `scan` are our own, small enough for a CPU:
they read only each query point's nearest cloud points. The manual is docs/gifs.md.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from common import Batch, Draw, Run, RunConfig, World, generator, option, run_command, warn
from data.gifs.batches import Samples
from models.gifs.encoders import Architecture, make_network
from models.gifs.extraction import CLAMP
from models.gifs.network import PairNet, Prediction
from pipelines.gifs import Parts, commands
from pipelines.gifs.options import Data
from pipelines.gifs.training import mesh_preview, set_up

# ----------------------------------------------------------------------------------------------------------------------
# Settings
#
# Each field is a flag: option(default, help). A resumed run may change only those with free=True.
# With unsets="other", giving this flag sets the field `other` to None: the two say one thing in two units.
# `RunConfig` (common/config.py) adds --steps, --global-batch and the like.


@dataclass(frozen=True, kw_only=True)
class Config(Data, RunConfig):
    """The flags of `train`. `Data` adds those of the data set."""

    # Network
    checkpoint: Path | None = option(None, "a model to fine-tune; its network replaces the one set here")
    encoder: Literal["grid", "nearest", "scan"] = option(
        "grid",
        "the network: grid is the paper's 3D CNN; nearest and scan read a query's nearest points, clean or noisy",
    )
    widths: tuple[int, ...] | None = option(
        None, "grid: channels of each stage; else features of a neighbour, and of a query", least=1, most=4096
    )
    hidden: int | None = option(None, "units of the heads (default: 256 for grid, else 48)", least=1, most=4096)
    heads: Literal["sound", "relu"] = option(
        "sound",
        "grid's output layers: `sound` (our fix) gives a logit; the authors' `relu` can get stuck at 0",
    )
    voxels: Literal["occupancy", "splat"] = option(
        "occupancy", "grid's input: occupancy marks each point's voxel, and splat shares a point among eight"
    )

    # Samples. --pairs (grid) and --cubes (others) size the pool that is labelled once; a step draws --samples from it.
    global_batch: int = option(4, "shapes per step over all ranks", least=1, most=2**20, unsets="batch_per_rank")
    samples: int = option(50_000, "pairs (grid) or cubes of each shape in a step", least=1, most=10**7)
    cubes: int = option(250_000, "cubes to label over all shapes, at 2 to 5 kB each", least=1, most=10**8)
    augment: bool = option(False, "turn and mirror each shape at random; only grid needs it")

    # Loss and optimiser
    distance_weight: float = option(10.0, "weight of the distance loss; the crossing loss has 1", least=0)
    epochs: float | None = option(1500, "passes over the shapes, instead of --steps", least=1e-6, free=True)
    optimizer: Literal["adam", "adadelta", "rmsprop"] = option(
        "adam", "optimiser; adam is fused, and the others synchronise with the GPU in every step"
    )
    lr: float = option(1e-4, "peak learning rate", least=0)
    lr_decay: Literal["constant", "linear"] = option(
        "constant", "learning-rate schedule; linear warms up for 1% of the run and falls over the last 70%"
    )
    beta2: float = option(0.999, "decay rate of Adam's second moment", least=0, most=0.999999)
    clip: float = option(0.0, "largest gradient norm; 0 does not clip", least=0)

    # Validation
    val_meshes: int = option(
        2, "shapes to mesh and score in a validation; with 0, one is meshed for the preview", least=0, free=True
    )
    val_resolution: int = option(120, "cubes along a side for a validation's meshes", least=12, most=1024, free=True)


# Seconds, for tests.
SMOKE = {
    "builtin_shapes": 12,
    "n_val": 4,
    "n_test": 3,
    "num_points": 500,
    "hidden": 16,
    "steps": 20,
    "global_batch": 12,
    "lr": 3e-3,
    "val_meshes": 0,
    "val_resolution": 16,
    "log_every": 1,
    "eval_every": 10,
    "save_every": 5,
}

# Minutes on a CPU.
CPU = {"lr_decay": "linear", "beta2": 0.99, "clip": 1, "procs": 1, "log_every": 100}

# Each is a --config, and lists only what differs from the defaults above.
PRESETS: dict[str, Mapping[str, Any]] = {
    "smoke": {**SMOKE, "encoder": "nearest", "widths": (8, 16), "cubes": 600, "samples": 8},
    "demo": {
        **CPU,
        "builtin_shapes": 1000,
        "encoder": "nearest",
        "steps": 10_000,
        "global_batch": 32,
        "samples": 3,
        "lr": 6e-3,
        "val_meshes": 1,
        "eval_every": 5000,
        "save_every": 2000,
    },
    "scans-smoke": {**SMOKE, "encoder": "scan", "widths": (8, 16), "cubes": 600, "samples": 8},
    "scans": {  # to fine-tune the shipped model, with --checkpoint scans-v2
        **CPU,
        "builtin_shapes": 3200,
        "builtin_parts": 0.35,
        "hard_clouds": True,
        "cubes": 800_000,
        "n_val": 24,
        "encoder": "scan",
        "steps": 150_000,
        "global_batch": 32,
        "samples": 2,
        "lr": 1.5e-3,
        "val_meshes": 1,
        "eval_every": 25_000,
        "save_every": 5000,
    },
    "grid-smoke": {**SMOKE, "input_res": 8, "widths": (4, 8), "pairs": 500, "samples": 128},
    "grid-cpu": {
        **CPU,
        "builtin_shapes": 150,
        "input_res": 48,
        "widths": (8, 16, 32),
        "hidden": 48,
        "voxels": "splat",
        "pairs": 20_000,
        "augment": True,
        "steps": 1000,
        "global_batch": 2,
        "samples": 2048,
        "lr": 5e-3,
        "distance_weight": 100,
        "val_meshes": 1,
        "eval_every": 500,
        "save_every": 500,
    },
    "shapenet-cars": {"input_data_glob": "/*/model.obj", "batch_per_rank": 2},  # the paper's
}

# ----------------------------------------------------------------------------------------------------------------------
# The method: its network, batch and loss
#
# A rank is one process, usually with one GPU. `world` has this rank's device, and `world.size` counts the ranks.
# DDP (DistributedDataParallel) averages their gradients.


def build_network(arch: Architecture, cfg: Config) -> PairNet:
    """Any `PairNet` (models/gifs/network.py) that keeps `self.arch`. `cfg` is there for settings that you add."""
    return make_network(arch)  # the one that --encoder names; the paper's is in models/gifs/grid_net.py


# `generate` and `evaluate` build this network too.
PARTS = Parts(Config, build_network)


def training_batch(draw: Draw, samples: Samples, cfg: Config) -> Batch:
    """This rank's batch for one step: B shapes, with G groups of n points each. A group is a pair, or a cube's corners.

    context    grid: the cloud, (B, N, 3). Else each query point's neighbourhood, (B, G, n, features)
    points     (B, G, n, 3), the query points
    distances  (B, G, n), from each point to the true surface
    labels     (B, G, pairs), for each pair in a group: 1 if the surface lies between the two

    G is --samples. grid has n = 2 and pairs = 1; the others have n = 8 and pairs = 28.

    `draw.items` are this rank's indices into the data set. Each has a random generator of its own in `draw.rngs`, so
    any split over the ranks sees the same batch.
    """
    context, points, distances, labels = samples.batch(draw.items.tolist(), draw.rngs, cfg.samples)
    if cfg.augment:
        context, points = samples.turned(context, points, draw.rngs)
    return context, points, distances, labels


def paper_losses(prediction: Prediction, batch: Batch, heads: str) -> tuple[Tensor, Tensor]:
    """The loss of each crossing flag (B, G, pairs), and of each distance (B, G, n).

    Distances beyond CLAMP, a tenth of the shape's size, do not matter.
    """
    _, _, true_distances, labels = batch
    flags, distances = prediction

    if heads == "relu":  # exactly the paper's: L1 on both
        flag_loss = (flags - labels).abs()
        distance_loss = (distances.clamp(max=CLAMP) - true_distances.clamp(max=CLAMP)).abs()
        return flag_loss, distance_loss

    # With our heads the flags are logits, and a distance that is wrongly beyond CLAMP still has a gradient.
    flag_loss = F.binary_cross_entropy_with_logits(flags, labels, reduction="none")
    near_loss = (distances - true_distances).abs()
    far_loss = (CLAMP - distances).relu()  # a far point need only be predicted beyond CLAMP
    return flag_loss, torch.where(true_distances < CLAMP, near_loss, far_loss)


def shape_losses(net: Any, prediction: Prediction, batch: Batch, cfg: Config) -> Tensor:
    """The crossing flags' loss plus the weighted distance loss of each shape: (B,)."""
    if hasattr(net, "losses"):  # a network may bring its own, as `nearest` and `scan` do
        context, _, true_distances, labels = batch
        flag_loss, distance_loss = net.losses(prediction, context, true_distances, labels)
    else:
        flag_loss, distance_loss = paper_losses(prediction, batch, cfg.heads)
    return flag_loss.mean(dim=(1, 2)) + cfg.distance_weight * distance_loss.mean(dim=(1, 2))


def make_optimizer(net: PairNet, cfg: Config) -> torch.optim.Optimizer:
    """One of the original's three. The loop sets its learning rate in every step."""
    if cfg.optimizer == "adam":
        return torch.optim.Adam(net.parameters(), betas=(0.9, cfg.beta2), fused=True)
    if cfg.optimizer == "rmsprop":
        return torch.optim.RMSprop(net.parameters(), momentum=0.9)
    return torch.optim.Adadelta(net.parameters())


def learning_rate(cfg: Config, step: int) -> float:
    """A constant; or a warm-up over 1% of the run, a constant, then a linear decay to 0 over the last 70%."""
    if cfg.lr_decay == "constant":
        return cfg.lr
    progress = (step - 0.5) / cfg.steps
    warmup = progress / 0.01
    decay = (1 - progress) / 0.7
    return cfg.lr * min(warmup, 1, decay)


# ----------------------------------------------------------------------------------------------------------------------
# Training


def train(cfg: Config, world: World) -> None:
    """Train a network, or go on training it. Meshes that `prepare` has not labelled yet are labelled first."""
    cfg, setup = set_up(cfg, world, PARTS)  # calls build_network, loads the data, and fills in the config's blanks
    net = setup.net
    data = setup.data
    optimizer = make_optimizer(net, cfg)

    # Each keyword's state_dict() is saved, and restored on resume. If you add a network or an optimiser, add it here.
    run = Run(cfg, world, setup.metadata, net=net, optimizer=optimizer)
    model = run.data_parallel(net)

    load = partial(training_batch, samples=data.train, cfg=cfg)
    for step, micro_batches in run.batches_from(load, len(data.train.shapes)):
        lr = learning_rate(cfg, step)
        optimizer.param_groups[0]["lr"] = lr

        for batch in micro_batches:  # just one, unless --micro-batch splits the batch
            context, points, _, _ = batch
            with world.autocast():
                prediction = model(context, points)  # plain `net` would skip DDP
            loss = shape_losses(net, prediction, batch, cfg).mean()
            run.backward(loss)
            run.log(loss=loss)

        grad_norm = run.step(optimizer, max_norm=cfg.clip)
        run.log(grad_norm=grad_norm, lr=lr)

        if cfg.due(step, cfg.eval_every):
            net.eval()
            run.log(**validate(net, data.val, cfg, world))
            run.log(**mesh_preview(net, data, cfg, cfg.preview_path(step), world))
            net.train()
            run.log_image("samples", cfg.preview_path(step))

        run.save_if_due(lowest=setup.best_by)  # in every step: after Ctrl-C or a signal, it saves and exits


@torch.no_grad()
def validate(net: PairNet, samples: Samples, cfg: Config, world: World) -> dict[str, float]:
    """The loss and the crossing flags' accuracy on held-out shapes. Each has the same samples every time."""
    if not samples.shapes:
        return {}

    def scores_of(index: int) -> dict[str, float]:
        on_cpu = samples.fixed(index, generator("validation", index), cfg.samples)
        batch = tuple(tensor.to(world.device) for tensor in on_cpu)
        context, points, _, labels = batch
        with world.autocast():
            prediction = net(context, points)
        values = {
            "loss": shape_losses(net, prediction, batch, cfg),
            "accuracy": (net.chance(prediction.flags) > 0.5) == (labels > 0.5),  # `chance` gives probabilities
            "flag_nonzero": prediction.flags != 0,  # a head that ends in a ReLU can die, and then gives only zeros
            "distance_nonzero": prediction.distances != 0,
        }
        return {name: value.cpu().double().mean().item() for name, value in values.items()}

    rows = world.map_items(scores_of, range(len(samples.shapes)))  # the ranks share the work
    means = {name: mean(row[name] for row in rows) for name in rows[0]}
    for head in ("flag", "distance"):
        zeros = 1 - means[f"{head}_nonzero"]
        if zeros > 0.95 and world.is_main:
            warn(f"the {head} head is dead: {zeros:.0%} of its outputs are 0. Start again with --heads sound.")
    return {"val_loss": means["loss"], "val_accuracy": means["accuracy"]}


# ----------------------------------------------------------------------------------------------------------------------
# The other commands. Their flags and files are in pipelines/gifs/.


def prepare(cfg: commands.PrepareConfig, world: World) -> None:
    """Split a folder of meshes; normalise, sample and label each. The same command goes on where it stopped."""
    commands.write_prepared(cfg, world)


def generate(cfg: commands.GenerateConfig, world: World) -> None:
    """Turn point clouds into oriented meshes, each in its cloud's own frame and with a preview."""
    commands.write_meshes(cfg, world, PARTS)


def evaluate(cfg: commands.EvaluateConfig, world: World) -> None:
    """Score meshes against the truth, beside the input cloud, and the true mesh against itself as the best score."""
    commands.write_scores(cfg, world, PARTS)


def export(cfg: commands.ExportConfig, world: World) -> None:
    """Write a run's network alone, as a small file to share. --checkpoint takes it."""
    commands.write_export(cfg, world, PARTS)


def main() -> None:
    """Read the command line, and run the command that it names (else `train`) on every rank."""
    # OLD_FLAGS accepts the flag names of the original code. Your own copy can leave it out.
    run_command([train, prepare, generate, evaluate, export], PRESETS, commands.OLD_FLAGS)


if __name__ == "__main__":
    main()
