"""Neural holography (Peng et al. 2020): train a network that turns a photo into the phase for an SLM.

    python train_holo.py --config demo                          # minutes on a CPU; the same command resumes
    python train_holo.py --config 1080p-green --data-dir DIV2K  # a rank per GPU; also under torchrun and srun
    python train_holo.py generate photo.jpg --checkpoint runs/demo/holo
    python train_holo.py generate photo.jpg --method sgd --channel rgb   # needs no training
    python train_holo.py reconstruct holograms --focus 19 20 21
    python train_holo.py evaluate --checkpoint runs/demo/holo

The manual is docs/holo.md.
"""

import math
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from common.checkpoint_file import run_checkpoints
from common.checkpoints import Checkpoints
from common.cli import parse
from common.config import RunConfig, convert, inputs, option
from common.errors import InputError, warn
from common.files import make_folder, write_json
from common.guard import StepGuard
from common.launch import launch
from common.loader import Batch, Draw, batches
from common.logger import Logger, read_metrics
from common.seeding import generator, rand, seed_torch
from common.world import World, data_parallel, micro_batches
from data.holo import original
from data.holo.display import Display, default_roi
from data.holo.model_files import Model, load_model, model_facts
from data.holo.phase_files import Encoding, Hologram, add_records, find_holograms, read_hologram, read_lut, read_records
from data.holo.photos import Fit, Photos, amplitude_of, find_photos, load_photos, split_photos
from data.holo.report import SHOWN, score_table, summary, write_report
from data.images import check_images, list_images, write_image
from data.inputs import find_inputs, unique_stems
from models.batch_norm import SyncedBatchNorm
from models.holo.classical import double_phase, gerchberg_saxton, sgd
from models.holo.generators import Activation, Architecture, Generator
from models.holo.optics import WAVELENGTHS, Optics, centred, size_text
from models.holo.propagator import Propagator, unit_field
from models.holo.scores import fitted_scale, jump_shares, score, to_srgb

# ----------------------------------------------------------------------------------------------------------------------
# Training

Squash = Literal["tanh", "flexmu", "identity"]
Fitting = Literal["cover", "contain", "crop"]
FITTING = "cover resizes a photo and crops it; contain adds black bars; crop keeps its pixels"


@dataclass(frozen=True, kw_only=True)
class Config(Display, RunConfig):
    # Data
    data_dir: Path | None = option(None, "a folder of photos, DIV2K, or a data YAML", free=True)
    builtin_data: bool = option(False, "without --data-dir, use scikit-image's photos", free=True)
    fit: Fitting = option("cover", FITTING)
    picture: tuple[int, ...] | None = option(
        None, "rows and columns of the photo, if it should not fill the ROI", least=1
    )
    zooms: tuple[float, ...] = option((1.0,), "train on random crops of each photo at these sizes", least=1, most=16)
    any_channel: bool = option(False, "train on all three channels of the photos, as if each were --channel")
    flip_ud: float = option(0.5, "chance of turning a photo upside down", least=0, most=1)
    flip_lr: float = option(0.5, "chance of mirroring it", least=0, most=1)
    val_images: int = option(100, "to validate on; held out, up to a fifth, if there is no split for it", least=1)
    skip_unreadable: bool = option(False, "leave out damaged image files instead of stopping", free=True)
    cache: Literal["ram", "disk"] | None = option(None, "where the crops stay (default: ram if small)", free=True)
    cache_dir: Path | None = option(None, "for the crops (default: ~/.cache/quintet)", free=True)
    # Model
    checkpoint: Path | None = option(None, "start from this model; its network replaces the one set here")
    model: Literal["holonet", "dprc", "nhvc", "unet", "ccnn", "residual", "carrier"] = option("holonet", "the network")
    width: int | None = option(None, "channels of the first level (default: the model's)", least=1, most=256)
    depth: int | None = option(None, "levels (default: the model's)", least=1, most=12)
    act_init: Squash | None = option(None, "on the first network (default: tanh for the first four models)")
    act_init_alpha: float = option(0.1, "flexmu's curvature; at least 0.1 is used", least=0, most=0.9999)
    act_init_beta: float = option(0.318, "flexmu's gain")
    act_last: Squash | None = option(None, "on the SLM's phase")
    act_last_alpha: float = option(0.1, "as for --act-init", least=0, most=0.9999)
    act_last_beta: float = option(0.318, "as for --act-init")
    scale: float | None = option(0.95, "s in the loss; lower asks for a brighter picture, none fits it", least=0.01)
    # Optimiser
    global_batch: int = option(16, "photos per step over all ranks", least=1, most=2**20, unsets="batch_per_rank")
    nominal_batch: int | None = option(None, "accumulate whole batches to about this many photos", least=1, most=2**20)
    lr: float = option(1e-4, "of Adam", least=0)
    lr_decay: Literal["plateau", "linear"] = option("plateau", "linear warms up for 3% and falls over the last 60%")
    patience: int = option(500, "epochs without a better loss, after which plateau takes 0.8 of the rate", least=0)
    beta2: float = option(0.999, "Adam's second decay rate", least=0, most=0.999999)
    clip: float = option(10.0, "largest gradient norm; 0 does not clip", least=0)
    eval_every: int = option(1000, "steps between validations and previews", least=1, free=True, unsets="eval_epochs")
    eval_epochs: int | None = option(None, "instead of --eval-every", least=1, free=True)
    keep_epochs: int = option(0, "if above 0, save every so many epochs and keep them all", free=True)


# fmt: off
FULL_HD = {"epochs": 500, "nominal_batch": 4, "fit": "crop", "save_every": 1000}  # FlexMU's recipe
PRESETS: dict[str, Mapping[str, Any]] = {
    "smoke": {
        "builtin_data": True, "slm": (24, 32), "roi": (18, 26), "distance": 0.4, "zooms": (1, 1.5, 2, 3),
        "model": "carrier", "width": 4, "depth": 2, "steps": 20, "global_batch": 12, "lr": 2e-3, "patience": 0,
        "log_every": 1, "eval_every": 10, "save_every": 5,
    },
    "demo": {
        "builtin_data": True, "slm": (128, 128), "distance": 2, "zooms": (1, 1.2, 1.5, 2, 2.5, 4),
        "any_channel": True, "model": "carrier", "steps": 8000, "global_batch": 1, "lr": 3e-3, "lr_decay": "linear",
        "beta2": 0.99, "clip": 0.01, "procs": 1, "log_every": 100, "eval_every": 1000, "save_every": 1000,
    },
    **{f"1080p-{colour}": FULL_HD | {"channel": colour[0]} for colour in ("red", "green", "blue")},
}

# FlexMU's spellings. Those that name no setting of ours go through `original.translate`.
TRANSLATED = {name: name for name in ("data", "project", "name")}
OLD_FLAGS: dict[str, Mapping[str, str | None]] = {
    "train": original.KEYS | TRANSLATED | {
        "batch_size": "global_batch", "nbs": "nominal_batch", "lr0": "lr", "pretrained_weight": "pretrained_weight",
        "sampling_interval": "eval_epochs", "save_period": "keep_epochs",
        "act_init_name": "act_init", "act_last_name": "act_last",
    },
    "evaluate": TRANSLATED | {"weight": "checkpoint", "save_all_poh": "save_all", "save_all_recon": "save_all"},
}
# fmt: on


class Schedule:
    """Sets the learning rate. A plateau is judged by each epoch's loss over all ranks, so that they decide alike."""

    def __init__(self, optimizer: torch.optim.Optimizer, cfg: Config, epoch: int, world: World) -> None:
        self.group, self.cfg, self.epoch, self.world = optimizer.param_groups[0], cfg, epoch, world
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=cfg.patience)
        self.on_device: list[Tensor] = []
        self.losses: list[float] = []  # of this epoch so far

    def start(self, step: int) -> float:
        if self.cfg.lr_decay == "linear":
            progress = (step - 0.5) / self.cfg.steps
            self.group["lr"] = self.cfg.lr * min(progress / 0.03, 1, (1 - progress) / 0.6)
        return self.group["lr"]

    def finish(self, step: int, loss: Tensor) -> None:
        if self.cfg.lr_decay == "plateau":
            self.on_device.append(loss)
            if step % self.epoch == 0:
                losses, self.losses = self.state_dict()["losses"], []
                self.plateau.step(sum(losses) / len(losses) if losses else math.inf)

    def state_dict(self) -> dict[str, Any]:
        if self.on_device:
            steps, self.on_device = zip(*self.world.gather(torch.stack(self.on_device).tolist()), strict=True), []
            self.losses += filter(math.isfinite, (sum(ranks) / len(ranks) for ranks in steps))
        return {"losses": self.losses, "best": self.plateau.best, "bad_epochs": self.plateau.num_bad_epochs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses, self.plateau.best, self.plateau.num_bad_epochs = (
            state[k] for k in ("losses", "best", "bad_epochs")
        )


def training_batch(draw: Draw, photos: Photos, cfg: Config) -> Batch:
    """uint8 (B, 1, *roi). Each crop has its own generator, so any split over ranks sees the same."""
    crops = []
    for item, (top, left, channel, ud, lr) in zip(draw.items.tolist(), rand(draw.rngs, 5).tolist(), strict=True):
        crop = photos.crop(item, top, left, channel)
        crops.append(crop.flip([axis for axis, flip in enumerate((ud < cfg.flip_ud, lr < cfg.flip_lr)) if flip]))
    return (centred(torch.stack(crops)[:, None], photos.roi),)


def hologram_loss(
    net: Callable[..., Tensor], pixels: Tensor, propagator: Propagator, scale: float | None, world: World
) -> Tensor:
    """The mean squared error of the amplitude that reaches the ROI, for each photo: (B,). There are no labels."""
    target = amplitude_of(pixels)  # (B, 1, *roi)
    with world.autocast():
        phase = net(target, propagator)  # (B, 1, *slm), float32
    amplitude = propagator(unit_field(phase)).abs()
    return ((scale or fitted_scale(amplitude.detach(), target)) * amplitude - target).square().mean((1, 2, 3))


def train(cfg: Config, world: World) -> None:
    """Train a generator for one colour of one display, or go on training it."""
    cfg, photos, net, optics = prepare_training(cfg, world)
    parameters = sum(map(torch.numel, net.parameters()))
    plan = f"{cfg.model}, {parameters:,} parameters, {cfg.steps:,} steps of {cfg.global_batch}, {world}: {cfg.run_dir}"
    world.print(f"{photos}\n{optics}\n{plan}")
    if cfg.dry_run:
        return

    net.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    propagator = Propagator(optics, world.device)
    optimizer = torch.optim.Adam(net.parameters(), cfg.lr, betas=(0.9, cfg.beta2), fused=True)
    schedule = Schedule(optimizer, cfg, math.ceil(len(photos) / cfg.global_batch), world)
    guard, log = StepGuard(optimizer, cfg, world), Logger(cfg, world)
    facts = photos.facts | model_facts(net.arch, optics)
    checkpoints = Checkpoints(cfg, world, facts, net=net, optimizer=optimizer, guard=guard, schedule=schedule, log=log)
    done = checkpoints.resume()
    if done >= cfg.steps:
        return

    model: Any = data_parallel(net, world, example=(torch.ones(1, 1, *optics.roi, device=world.device), propagator))
    model = torch.compile(model) if cfg.compile else model
    load = partial(training_batch, photos=photos, cfg=cfg)

    with log.recording(done):
        for step, batch in batches(load, len(photos), cfg, world, done):
            lr = schedule.start(step)
            loss = torch.zeros((), device=world.device)
            for (pixels,) in micro_batches(model, batch, cfg.micro_batch):
                # Through the wrapper, or the ranks drift apart. DDP takes their mean, hence the factor.
                share = hologram_loss(model, pixels, propagator, cfg.scale, world).sum() * world.size / cfg.global_batch
                guard.scale(share).backward()
                loss += share.detach()
            grad_norm = guard.step(step, max_norm=cfg.clip)
            schedule.finish(step, loss)

            scores = {}
            if cfg.due(step, cfg.eval_every):
                preview = cfg.preview_path(step)
                scores = validate(net.eval(), photos, propagator, cfg, preview, world)
                log.image(step, "samples", preview)
                net.train()
            log.add(step, loss=loss, grad_norm=grad_norm, lr=lr, **scores)
            checkpoints.save_if_due(step, score=scores.get("val_loss"))


def prepare_training(cfg: Config, world: World) -> tuple[Config, Photos, Generator, Optics]:
    """Settle what the config leaves open, and build the untrained or pretrained network."""
    if (channel := cfg.channel or "g") == "rgb":
        raise InputError(
            "a network learns one wavelength: train with --channel r, g and b, and give generate all three"
        )
    if cfg.data_dir is None and not cfg.builtin_data:
        raise InputError("there is no data: give --data-dir (or try --config demo)")
    optics = cfg.optics(channel, speak=world.is_main)
    seed_torch(cfg.seed, "weights")
    if cfg.checkpoint:  # once the run has saved, it no longer depends on the model that it came from
        base = load_model(cfg.run_dir if run_checkpoints(cfg.run_dir) else cfg.checkpoint).net
        arch = base.arch
    else:
        arch = Architecture.default(cfg.model, optics.slm, cfg.width, cfg.depth)
    act_init = Activation(cfg.act_init, cfg.act_init_alpha, cfg.act_init_beta) if cfg.act_init else arch.act_init
    act_last = Activation(cfg.act_last, cfg.act_last_alpha, cfg.act_last_beta) if cfg.act_last else arch.act_last
    net = Generator(replace(arch, act_init=act_init, act_last=act_last))
    if cfg.checkpoint:
        net.load_state_dict(base.state_dict())

    photos = load_photos(cfg, channel, optics.roi)
    settled = {name: getattr(arch, name) for name in ("model", "width", "depth")} | cfg.settled(channel, optics)
    for name, activation in (("act_init", act_init), ("act_last", act_last)):
        settled |= {name: activation.name, f"{name}_alpha": activation.alpha, f"{name}_beta": activation.beta}
    batch = cfg.batch_per_rank * world.size if cfg.batch_per_rank else cfg.global_batch
    if (parts := round((cfg.nominal_batch or 0) / batch)) > 1:
        settled |= {"global_batch": batch * parts, "batch_per_rank": None}
        settled |= {"micro_batch": cfg.micro_batch or math.ceil(batch / world.size)}
    cfg = replace(cfg, **settled, nominal_batch=None).resolved(len(photos), world.size)
    epoch = math.ceil(len(photos) / cfg.global_batch)
    if cfg.eval_epochs:
        cfg = replace(cfg, eval_every=cfg.eval_epochs * epoch, eval_epochs=None)
    if cfg.keep_epochs > 0:
        cfg = replace(cfg, save_every=cfg.keep_epochs * epoch, keep=10**6, keep_epochs=0)
    if any(isinstance(module, SyncedBatchNorm) for module in net.modules()):
        cfg.require_equal_passes(world.size)
    return cfg, photos, net, optics


@torch.no_grad()
def validate(
    net: Generator, photos: Photos, propagator: Propagator, cfg: Config, preview: Path, world: World
) -> dict[str, float]:
    """Scores of the held-out photos. The preview shows the first, its 8-bit phase file and what that file displays."""

    def measure(indices: range) -> dict[str, float]:
        pixels = photos.held_out(indices.start).to(world.device)  # (1, *roi)
        target = amplitude_of(pixels)
        with world.autocast():
            phase = net(target[None], propagator)[0]
        amplitude = propagator(unit_field(phase)).abs()
        if indices.start == 0:
            hologram, shown = display(phase[0], target[0], propagator, Encoding())
            photo, seen = centred(torch.stack([pixels[0] / 255, to_srgb(hologram.scale * shown)]), propagator.slm).cpu()
            write_image(preview, torch.cat([photo, hologram.grey / 255, seen], dim=1)[None])
        scores = score(amplitude, target)
        loss = float(((cfg.scale or scores["scale"]) * amplitude - target).square().mean())
        return {"val_loss": loss, "val_psnr": scores["psnr_amp"], "val_scale": scores["scale"]}

    rows = world.map(measure, len(photos.val.pixels), 1)
    return {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}


# ----------------------------------------------------------------------------------------------------------------------
# Making and viewing holograms

Method = Literal["net", "net+sgd", "double-phase", "gs", "sgd"]
ITERATIONS = {"net+sgd": 10, "gs": 100, "sgd": 200}


@dataclass(frozen=True, kw_only=True)
class FileOptions(Display):
    output: Path | None = option(None, "folder to write to (default: in the run's folder, else holograms/)")
    invert: bool | None = option(None, "grey falls as the phase rises (default: yes)")
    lut: Path | None = option(None, "a text file with the panel's grey for each of the 256 phase levels")

    def encoding(self, base: Encoding = Encoding()) -> Encoding:  # noqa: B008 (it is frozen)
        inverted = base.inverted if self.invert is None else self.invert
        return replace(base, inverted=inverted, lut=read_lut(self.lut) if self.lut else base.lut)


@dataclass(frozen=True, kw_only=True)
class MethodOptions(FileOptions):
    checkpoint: tuple[Path, ...] = option((), "a run folder or checkpoint; repeat the flag to give each colour its own")
    run_dir: Path | None = option(None, "stands in for --checkpoint, if it has been trained")
    iterations: int | None = option(None, "default: 200 for sgd, 100 for gs, 10 for net+sgd; untuned, 500", least=0)
    tuned: bool = option(True, "--no-tuned runs gs and sgd with the settings of Peng et al. 2020")


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(MethodOptions):
    photos: tuple[Path, ...] = inputs("photos, or folders of them")
    method: Method = option("net", "net+sgd refines the network's phase; the last three need no checkpoint")
    fit: Fitting = option("cover", FITTING)
    offset: str = option("0", "radians to add to the phase, or auto: what leaves the fewest 2 pi jumps")
    panel: tuple[int, ...] | None = option(None, "pad the files to these rows and columns", least=8, most=8192)


@dataclass(frozen=True, kw_only=True)
class ReconstructConfig(FileOptions):
    files: tuple[Path, ...] = inputs("phase maps, or folders of them. Ours know their optics; others need the flags")
    focus: tuple[float, ...] = option((), "distances in cm, for a focal stack")


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(MethodOptions):
    data_dir: Path | None = option(None, "photos to score: a val split, else all (default: those held out)")
    count: int | None = option(None, "score only the first so many", least=1)
    methods: tuple[Method, ...] | None = option(None, "default: all that can run")
    fit: Fitting | None = option(None, f"{FITTING} (default: as in training)")
    save_all: bool = option(False, "also write each photo's phase and reconstruction, in a folder for each method")


@dataclass(frozen=True)
class Colour:
    channel: str
    propagator: Propagator
    model: Model | None


def open_colours(cfg: MethodOptions, needs_net: bool, world: World) -> list[Colour]:
    """The optics and the network of each colour. Flags overrule the optics that a checkpoint carries."""
    paths = cfg.checkpoint or ([cfg.run_dir] if cfg.run_dir and run_checkpoints(cfg.run_dir) else [])
    models = {model.channel: model for model in (load_model(path, world.device) for path in paths)}
    if len(models) < len(paths):
        raise InputError("two of the checkpoints were trained for the same colour: give one for each")
    if needs_net and not models:
        raise InputError("which network? Give --checkpoint, or use a method that needs none, such as sgd")
    colours = []
    for channel in cfg.channel or [channel for channel in "rgb" if channel in models] or "g":
        model = models.get(channel) or next(iter(models.values()), None)
        optics = cfg.optics(channel, model.optics_of(channel) if model else None, speak=world.is_main)
        world.print(f"{channel}: {optics}")
        if model and needs_net and optics != model.optics and world.is_main:
            warn(f"{model.origin} was trained for other optics ({model.optics}), and may be far worse with these")
        colours.append(Colour(channel, Propagator(optics, world.device), model))
        if model and cfg.compile:
            model.net.compile()
    if len({colour.propagator.roi for colour in colours}) > 1:
        raise InputError("the checkpoints were trained for different ROIs: give --slm and --roi")
    return colours


@torch.no_grad()
def solve(method: str, target: Tensor, colour: Colour, cfg: MethodOptions, world: World) -> Tensor:
    """An amplitude (*roi) to a phase (*slm)."""
    propagator = colour.propagator
    if colour.model and method.startswith("net"):
        with world.autocast():
            phase = colour.model.net(target[None, None], propagator)[0, 0]
    elif cfg.tuned or method == "double-phase":
        phase = double_phase(target, propagator)
    else:
        phase = (torch.rand(propagator.slm, generator=generator(cfg.seed, "phase")) - 0.5).to(world.device)
    if method not in ITERATIONS:
        return phase
    tuned = cfg.tuned or method == "net+sgd"
    steps = cfg.iterations if cfg.iterations is not None else ITERATIONS[method] if tuned else 500
    return (gerchberg_saxton if method == "gs" else sgd)(target, propagator, phase, steps, tuned)


def display(phase: Tensor, target: Tensor, propagator: Propagator, encoding: Encoding) -> tuple[Hologram, Tensor]:
    """A phase as its file, and the amplitude that this file puts on the ROI. Every score is of that amplitude."""
    hologram = Hologram(encoding.encode(phase), propagator.optics, encoding)
    amplitude = propagator(hologram.field().to(phase.device)).abs()
    return replace(hologram, scale=float(fitted_scale(amplitude, target))), amplitude


def as_photo(planes: Mapping[str, Tensor]) -> Tensor:
    """Amplitudes by channel to sRGB: grey if there is one, else colour."""
    first = next(iter(planes.values()))
    channels = [first] if len(planes) == 1 else [planes.get(channel, torch.zeros_like(first)) for channel in "rgb"]
    return to_srgb(torch.stack(channels)).cpu()


@dataclass(frozen=True)
class Result:
    holograms: dict[str, Hologram]
    photo: Tensor
    scores: dict[str, float]
    seconds: float  # to find the phases

    def write(self, folder: Path, stem: str, **notes: Any) -> dict[str, Any]:
        """Returns the files' records."""
        write_image(folder / f"{stem}_recon.png", self.photo)
        files = {f"{stem}_phase_{channel}.png": hologram for channel, hologram in self.holograms.items()}
        return {name: hologram.write(folder / name, **notes, scores=self.scores) for name, hologram in files.items()}


def make(
    method: str,
    target: Tensor,
    colours: list[Colour],
    encoding: Encoding,
    offset: float | None,
    cfg: MethodOptions,
    world: World,
) -> Result:
    """The holograms of one target (colours, *roi). An offset of None is chosen for each."""
    start = time.perf_counter()
    phases = [solve(method, plane, colour, cfg, world) for plane, colour in zip(target, colours, strict=True)]
    float(phases[-1][0, 0])  # waits for the device
    seconds = time.perf_counter() - start
    holograms, amplitudes, jumps = {}, {}, 0.0
    for phase, plane, colour in zip(phases, target, colours, strict=True):
        shift = 2 * math.pi * int(jump_shares(phase).argmin()) / 256 if offset is None else offset
        jumps += float(jump_shares(phase + shift)[0]) / len(colours)
        hologram, amplitude = display(phase + shift, plane, colour.propagator, encoding)
        holograms[colour.channel], amplitudes[colour.channel] = hologram, amplitude
    scores = score(torch.stack(list(amplitudes.values())), target) | {"jumps": jumps}
    photo = as_photo({channel: holograms[channel].scale * amplitude for channel, amplitude in amplitudes.items()})
    return Result(holograms, photo, scores, seconds)


def generate(cfg: GenerateConfig, world: World) -> None:
    """Turn photos into 8-bit phase maps, each with its simulated reconstruction."""
    files = find_inputs(cfg.photos, list_images, "photos")
    encoding = replace(cfg.encoding(), panel=cfg.pair("panel"))
    offset = None if cfg.offset == "auto" else convert(cfg.offset, float, "--offset, unless it is auto,")
    colours = open_colours(cfg, cfg.method.startswith("net"), world)
    model, propagator = colours[0].model, colours[0].propagator
    if encoding.panel and world.is_main and any(map(int.__lt__, encoding.panel, propagator.slm)):
        warn(f"--panel crops the {size_text(propagator.slm)} hologram, and the light of the cut pixels is lost")
    output = cfg.output or (model.run_dir / "generated" if model and model.run_dir else Path("holograms"))
    check_images(files, world)
    read_records(output)  # so that a foreign optics.json is refused before the work
    world.print(f"{len(files)} photos by {cfg.method}, {world}: {output}")
    if cfg.dry_run:
        return

    fit = Fit(propagator.roi, cfg.fit, "".join(colour.channel for colour in colours))
    stems = unique_stems(file.stem for file in files)
    make_folder(output)

    def work(indices: range) -> tuple[dict[str, Any], dict[str, float]]:
        file = files[indices.start]
        target = amplitude_of(fit.pixels(file).to(world.device))
        result = make(cfg.method, target, colours, encoding, offset, cfg, world)
        records = result.write(output, stems[indices.start], source=str(file), method=cfg.method)
        return records, result.scores | {"seconds": result.seconds}

    records, rows = zip(*world.map(work, len(files), 1, "holograms"), strict=True)
    if world.is_main:
        add_records(output, {name: record for part in records for name, record in part.items()})
        print(score_table(summary({cfg.method: list(rows)})))


def reconstruct(cfg: ReconstructConfig, world: World) -> None:
    """Simulate what phase maps show, at their own distance or through a focal stack."""
    pictures = find_holograms(cfg.files, cfg.channel or "g")
    check_images([file for _, files in pictures for file in files.values()], world)
    output = cfg.output or Path("holograms/reconstructed")
    world.print(f"{len(pictures)} pictures, {world}: {output}")
    propagator_of = lru_cache(maxsize=3 * 4)(partial(Propagator, device=world.device))

    def work(indices: range) -> None:
        stem, files = pictures[indices.start]
        holograms = {}
        for channel, file in files.items():
            grey, known = read_hologram(file, channel)
            if known is None and cfg.distance is None:
                raise InputError(f"{file} does not record its optics: give --distance, and see --help for the others")
            base = known.optics if known else Optics(WAVELENGTHS[channel], slm=grey.shape, roi=default_roi(grey.shape))
            optics = cfg.optics(channel, base, speak=indices.start == 0 and not known)
            known = known or Hologram(grey, optics, Encoding())
            holograms[channel] = replace(known, optics=optics, encoding=cfg.encoding(known.encoding))
        if len({hologram.optics.roi for hologram in holograms.values()}) > 1:
            raise InputError(f"the colours of {stem} have different ROIs: give --slm and --roi")
        for distance in () if cfg.dry_run else cfg.focus or [None]:
            planes = {}
            for channel, hologram in holograms.items():
                optics = hologram.optics if distance is None else replace(hologram.optics, distance=distance)
                amplitude = propagator_of(optics)(hologram.field().to(world.device)).abs()
                # Without a recorded exposure, the brightest 0.1% become white.
                planes[channel] = amplitude * (hologram.scale or 1 / amplitude.quantile(0.999).clamp(min=1e-6))
            write_image(output / f"{stem}_recon{'' if distance is None else f'_{distance:g}cm'}.png", as_photo(planes))

    world.map(work, len(pictures), 1, "pictures")


def evaluate(cfg: EvaluateConfig, world: World) -> None:
    """Score the network beside the classical methods, on the 8-bit files that each would write."""
    colours = open_colours(cfg, any(method.startswith("net") for method in cfg.methods or ()), world)
    model, encoding = colours[0].model, cfg.encoding()
    possible = [method for method in get_args(Method) if model or not method.startswith("net")]
    methods = list(dict.fromkeys(cfg.methods or possible))
    if cfg.data_dir or not model:
        splits = find_photos(cfg.data_dir)
        files = splits.get("val", splits["train"])[: cfg.count]
    else:
        trained_on = model.training["data_dir"]
        files = split_photos(trained_on and Path(trained_on), model.training["val_images"])[1][: cfg.count]
    fitting = cfg.fit or (model.training["fit"] if model else "cover")
    fit = Fit(colours[0].propagator.roi, fitting, "".join(colour.channel for colour in colours))
    output = cfg.output or cfg.run_dir or (model and model.run_dir) or Path("holograms")
    check_images(files, world)
    world.print(f"{len(files)} photos by {', '.join(methods)}, {world}: {output / 'report.png'}")
    if cfg.dry_run:
        return

    make_folder(output)
    stems = unique_stems(file.stem for file in files)
    for method in methods:  # a first call plans FFTs and picks kernels, which is no part of the time per frame
        for colour in colours:
            solve(method, torch.ones(fit.size, device=world.device), colour, replace(cfg, iterations=1), world)

    def work(indices: range) -> tuple[dict[str, dict[str, float]], dict[str, Tensor]]:
        index, rows = indices.start, {}
        target = amplitude_of(fit.pixels(files[index]).to(world.device))
        panels = {"target": as_photo(dict(zip(fit.channels, target, strict=True)))}
        for method in methods:
            result = make(method, target, colours, encoding, 0, cfg, world)
            rows[method], panels[method] = result.scores | {"seconds": result.seconds}, result.photo
            panels.setdefault(f"phase, {methods[0]}", result.holograms[fit.channels[0]].grey[None] / 255)
            if cfg.save_all:
                records = result.write(output / method, stems[index], source=str(files[index]), method=method)
                add_records(output / method, records)
        return rows, panels if index < SHOWN else {}

    rows, panels = zip(*world.map(work, len(files), 1, "photos"), strict=True)
    if not world.is_main:
        return
    result = {
        "version": 1,
        "weights": {colour.channel: colour.model and colour.model.origin for colour in colours},
        "optics": {colour.channel: asdict(colour.propagator.optics) for colour in colours},
        "settings": {"fit": fitting, "tuned": cfg.tuned, "iterations": cfg.iterations or "default", "on": str(world)},
        **summary({method: [row[method] for row in rows] for method in methods}),
        "items": [{"file": str(file), **row} for file, row in zip(files, rows, strict=True)],
    }
    write_json(output / "eval.json", result)
    metrics = read_metrics(model.run_dir) if model and model.run_dir else []
    write_report(output / "report.png", result, panels[:SHOWN], metrics)
    print(score_table(result))


def main() -> None:
    argv = [original.located(word) for word in sys.argv[1:]]
    launch(*parse([train, generate, reconstruct, evaluate], PRESETS, OLD_FLAGS, argv, original.translate))


if __name__ == "__main__":
    main()
