"""What train_gvs.py needs round its loops: its scenes and first weights, and the scores and previews of a validation.

`cfg` is the script's `Config` throughout.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from common.errors import InputError, warn
from common.world import World
from data.gvs.dataset import SceneSet, load_scenes
from data.gvs.legends import closest_class
from data.gvs.scenes import read_photo
from data.gvs.splits import spread
from data.images import write_image
from data.images.grids import grid
from models.gvs.architecture import SUN_FIELDS, WITH_PALETTE, Architecture
from models.gvs.model import GVS, KEPT_STYLES
from models.gvs.perceptual import Perceptual
from models.gvs.textures import ROLES, Painter
from pipelines.gvs.features import load_perceptual
from pipelines.gvs.model import load_model, model_metadata
from pipelines.gvs.scoring import Outcome, outcomes, summary
from pipelines.loading import Config, Parts, starting_point


@dataclass(frozen=True)
class Setup:
    """What a run starts from."""

    data: SceneSet
    model: GVS  # on this rank's device
    perceptual: Perceptual | None  # the perceptual loss, unless --lambda-vgg is 0
    metadata: dict[str, Any]  # for `Run`


def set_up(cfg: Config, world: World, parts: Parts) -> tuple[Config, Setup]:
    """Load the data, and build the model and the perceptual loss.

    The config comes back with no blanks. Its `sun_steps` then counts stage 1, and its `steps` the whole run.
    """
    # Making the data can take long, so a batch that does not suit the ranks is refused first.
    cfg.resolved(1, world.size)  # 1 stands in for the number of scenes
    flags: Any = cfg

    pretrained = None
    if flags.pre_trained_sun:
        pretrained = load_model(starting_point(cfg, flags.pre_trained_sun), parts=parts)

    perceptual = None
    if flags.lambda_vgg and not flags.stop_after_sun:
        remedy = "give --perceptual-weights FILE or another --perceptual, or turn it off with --lambda-vgg 0"
        perceptual = load_perceptual(flags.perceptual, flags.perceptual_weights, remedy).to(world.device)

    data = load_scenes(flags, world, pretrained.classes if pretrained else None)
    if not data.train:
        raise InputError(f"{flags.data_dir} has only test scenes")

    # What was really used goes into config.yaml, and a resume is checked against it.
    flags = replace(flags, num_classes=len(data.reader.classes))
    if flags.modulation in WITH_PALETTE:
        flags = replace(flags, z_dim=3 * len(data.reader.classes))
    if pretrained:
        pretrained.check_classes(data.reader.classes)
        sun_settings = {name: getattr(pretrained.net.arch, name) for name in SUN_FIELDS}
        flags = replace(flags, sun_epochs=None, sun_steps=0, **sun_settings)
    elif not data.stereo or flags.num_planes == 1:  # nothing shows depth, so the model is flat and only paints
        flags = replace(flags, sun_epochs=None, sun_steps=0, num_layers=1, num_planes=1)
    elif not (flags.sun_steps or flags.sun_epochs) and world.is_main:
        warn("stage 1 has no steps, so stage 2 learns on random geometry: see --pre-trained-sun")
    flags = _in_steps(flags, len(data.train), world)
    world.print(f"{data}\nstage 1 ends at step {flags.sun_steps:,}" if flags.sun_steps else str(data))

    arch = Architecture(**{field.name: getattr(flags, field.name) for field in fields(Architecture)})
    model: Any = parts.build_network(arch, flags)
    if pretrained:
        model.sun.load_state_dict(pretrained.net.sun.state_dict())
    for module in model.modules():
        if isinstance(module, Painter):
            module.give_roles([closest_class(name, data.reader.classes.names) for name in ROLES])
    model.to(world.device, memory_format=torch.channels_last)

    metadata = {"checksum": data.checksum()} | model_metadata(arch, data)
    return flags, Setup(data, model, perceptual, metadata)


def _in_steps(cfg: Any, scenes: int, world: World) -> Any:
    """Turn both stages' epochs into steps."""
    resolved = cfg.resolved(scenes, world.size)
    sun_steps = cfg.sun_steps or 0
    if cfg.sun_epochs:
        sun_steps = math.ceil(cfg.sun_epochs * scenes / resolved.global_batch)

    steps = resolved.steps
    if cfg.epochs:  # they count only stage 2
        steps += sun_steps
    if cfg.stop_after_sun:
        if sun_steps == 0:
            raise InputError("there is no stage 1 to stop after: it needs several views of each scene, and some steps")
        steps = min(steps, sun_steps)
    return replace(resolved, sun_epochs=None, sun_steps=sun_steps, steps=steps)


@torch.no_grad()
def validate(model: GVS, data: SceneSet, preview: Path, world: World, paints: bool) -> dict[str, float]:
    """Score the held-out scenes and draw some at `preview`. Once stage 2 has begun, the model `paints` photos too."""
    if paints:
        _renew_styles(model, data, world)
    model.sun.eval()
    results = outcomes(model, paints, data.val or data.train[:1], data.reader, world)
    model.sun.train(not paints)
    if world.is_main:
        _write_preview(preview, results)
    if not data.val:
        return {}
    return {f"val_{name}": value for name, value in summary(results).get("ours", {}).items()}


def _renew_styles(model: GVS, data: SceneSet, world: World) -> None:
    """The model keeps the styles of some training photos, which `render` draws its random ones from."""
    photos = [read_photo(scene.shots[0].photo, model.arch.size) for scene in spread(data.train, KEPT_STYLES)]
    photos.sort(key=lambda photo: -photo[2, : model.arch.height // 4].float().mean())  # by the blue of the top quarter
    with world.autocast():
        styles = model.style_of(torch.stack(photos))
    model.styles.copy_(styles[torch.arange(KEPT_STYLES) % len(photos)])  # few photos are repeated


def _write_preview(path: Path, results: Sequence[Outcome]) -> None:
    """A row for each scene: input, style, our disparity, labels and photo, and the target."""
    rows = [list(outcome.pictures.values()) for outcome in results if outcome.pictures]
    pictures = torch.stack([picture for row in rows for picture in row])
    write_image(path, grid((255 * pictures).round().byte(), len(rows[0])))
