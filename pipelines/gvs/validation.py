"""What training measures and draws on its held-out scenes."""

from pathlib import Path

import torch

from common.world import World
from data.gvs.dataset import SceneSet
from data.gvs.scenes import read_photo
from data.gvs.splits import spread
from models.gvs.model import GVS, KEPT_STYLES
from pipelines.gvs.report import write_preview
from pipelines.gvs.scoring import outcomes, summary


@torch.no_grad()
def validate(model: GVS, data: SceneSet, preview: Path, world: World, paints: bool) -> dict[str, float]:
    """Score the held-out scenes and draw some at `preview`. Once stage 2 has begun, the model `paints` photos too."""
    if paints:
        _renew_styles(model, data, world)
    model.sun.eval()
    results = outcomes(model, paints, data.val or data.train[:1], data.reader, world)
    model.sun.train(not paints)
    if world.is_main:
        write_preview(preview, results)
    if not data.val:
        return {}
    return {f"val_{name}": value for name, value in summary(results).get("ours", {}).items()}


def _renew_styles(model: GVS, data: SceneSet, world: World) -> None:
    """The model keeps the styles of some training photos, which `render` draws its random ones from."""
    photos = [read_photo(scene.shots[0].photo, model.arch.size) for scene in spread(data.train, KEPT_STYLES)]
    with world.autocast():
        styles = model.style_of(torch.stack(photos))
    model.styles.copy_(styles[torch.arange(KEPT_STYLES) % len(photos)])  # few photos are repeated
