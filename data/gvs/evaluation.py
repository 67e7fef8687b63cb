"""Scoring a model on pairs of views, each score beside its trivial baselines."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from common.pixels import MOST_DB, psnr
from common.world import World
from data.gvs.dataset import spread
from data.gvs.scenes import Reader, Scene, stacked
from models.gvs.model import GVS
from models.gvs.paths import poses_at
from models.gvs.perceptual import Perceptual, distance
from models.gvs.scores import confusion, disparity_error, label_scores
from models.similarity import frechet_distance, ssim, statistics

SHOWN, FITTED = 6, 120  # scenes
CONVENTIONS = {
    "pairs": "the test list's, or else camera 0 to camera 1 of each scene; a single view is its own target",
    "size": "everything is resized to the model's: photos bilinearly with antialiasing, maps to the nearest pixel",
    "psnr, ssim": "of the whole target view in [0, 1], and then the mean over scenes; SSIM has a 7 x 7 uniform window",
    "miou, accuracy": "from one confusion matrix of all target views, over the classes that occur in either",
    "disparity_px": "mean error in the source view where depth is known, at the rig's baseline and the model's size",
    "perceptual": "the perceptual loss, through the network of the Frechet distance",
    "frechet_NAME": "between the results and the target photos, on that network's last feature map averaged over the"
    " picture, at the model's size. It is not FID, and it is biased upwards on few scenes.",
    "ours": "with the style of the source photo",
    "no warp": "our photo of the source view",
    "other style": "with the style of a scene in another weather, or failing that of another scene",
    "class colours": "each class's mean training colour in that weather, painted on our predicted labels",
    "copy": "the true source view, unmoved; for photos this knows more than any model does",
    "median": "each pixel's median disparity in training",
}


@dataclass
class Outcome:
    """Of one scene. Each dict is by method."""

    scores: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    confusions: dict[str, Tensor] = field(default_factory=dict)
    features: dict[str, Tensor] = field(default_factory=dict)
    pictures: dict[str, Tensor] = field(default_factory=dict)


class Baselines:
    def __init__(self, scenes: Sequence[Scene], reader: Reader) -> None:
        scenes = spread(scenes, FITTED)
        batch = stacked([reader.sample(scene, (0, 0)) for scene in scenes])
        self.median = batch.inverse_depth.nanmedian(0).values.nan_to_num()
        self.sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(256, 4, dtype=torch.float64))
        for scene, labels, photo in zip(scenes, batch.labels, batch.photo, strict=True):
            pixels = torch.cat([photo / 255, torch.ones_like(photo[:1])]).flatten(1).T.double()
            self.sums[scene.weather].index_add_(0, labels.flatten().long(), pixels)
        self.of_any_weather = torch.stack(list(self.sums.values())).sum(0)

    def painted(self, labels: Tensor, weather: str) -> Tensor:
        sums = self.sums[weather] + 1e-9 * self.of_any_weather
        return (sums[:, :3] / sums[:, 3:]).nan_to_num(0.5).float()[labels].permute(2, 0, 1)


@torch.no_grad()
def outcomes(
    net: GVS,
    paints: bool,
    scenes: Sequence[Scene],
    reader: Reader,
    world: World,
    baselines: Baselines | None = None,
    judge: Perceptual | None = None,
) -> list[Outcome]:
    """Each scene once over the ranks, through the code that `render` uses. Without `baselines`, only ours."""

    def work(indices: range) -> Outcome:
        scene, outcome = scenes[indices.start], Outcome()
        sample = reader.sample(scene, scene.fixed_pair)
        poses = poses_at(torch.stack([-sample.t, torch.zeros(3)]))

        def frames(photo: Tensor, count: int) -> list[Any]:
            with world.autocast():
                z = net.style_of(photo[None])[0, 0] if paints else None
            return list(net.frames(sample.labels, z, sample.camera, poses[:count], world.autocast))

        (moved, still), stereo = frames(sample.photo, 2), len(scene.shots) > 1
        predicted, target = moved.chances.argmax(0), sample.target_photo / 255
        photos, labels, depths = {"ours": moved.photo}, {"ours": predicted}, {"ours": still.inverse_depth}
        if baselines:
            later = [*scenes[indices.start + 1 :], *scenes[: indices.start + 1]]
            other = next((one for one in later if one.weather != scene.weather), later[len(later) // 2 - 1])
            photos["other style"] = frames(reader.sample(other, (0, 0), depth=False).photo, 1)[0].photo
            photos["class colours"] = baselines.painted(predicted, scene.weather)
            photos |= {"no warp": still.photo, "copy": sample.photo / 255} if stereo else {}
            labels["copy"], depths["median"] = sample.labels, baselines.median

        for name, photo in photos.items() if paints else ():
            outcome.scores[name] |= {
                "psnr": min(float(psnr(photo, target)), MOST_DB),
                "ssim": float(ssim(photo[None], target[None])),
            }
        if judge and paints:
            taps = {
                name: judge.features(2 * photo[None].to(world.device) - 1)
                for name, photo in (photos | {"target": target}).items()
            }
            outcome.features = {name: theirs[-1].mean((2, 3))[0].cpu() for name, theirs in taps.items()}
            for name in photos:
                outcome.scores[name]["perceptual"] = float(distance(taps[name], taps["target"]))
        if stereo:
            outcome.confusions = {
                name: confusion(one, sample.target_labels, len(reader.classes)) for name, one in labels.items()
            }
        for name, rho in depths.items() if sample.inverse_depth.isfinite().any() and not net.arch.flat else ():
            error = disparity_error(rho[None], sample.inverse_depth[None], reader.size[1] * sample.disparity_scale)
            outcome.scores[name]["disparity_px"] = float(error)
        if indices.start in spread(range(len(scenes)), SHOWN):
            outcome.pictures = {"input": coloured(sample.labels, reader), "style": sample.photo / 255}
            if not net.arch.flat:
                outcome.pictures |= {
                    "disparity": shaded(still.inverse_depth, net.arch.near_plane),
                    "our labels": coloured(predicted, reader),
                }
            outcome.pictures |= {name: photos[name] for name in ("ours", "class colours") if paints and name in photos}
            outcome.pictures["target"] = target
        return outcome

    return world.map(work, len(scenes), 1, "scenes" if baselines else None)


def coloured(labels: Tensor, reader: Reader) -> Tensor:
    """Unlabelled pixels are white."""
    colours = torch.tensor([*reader.classes.colours, (255, 255, 255)]) / 255
    return colours[labels.long().clamp(max=len(reader.classes))].permute(2, 0, 1)


def shaded(inverse_depth: Tensor, near: float) -> Tensor:
    return (inverse_depth * near).clamp(0, 1).sqrt().expand(3, -1, -1)


def summary(results: Sequence[Outcome], judge_name: str = "") -> dict[str, dict[str, float]]:
    lists: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for outcome in results:
        for method, scores in outcome.scores.items():
            for name, value in scores.items():
                lists[method][name].append(value)
    table = defaultdict(
        dict, {method: {name: mean(values) for name, values in row.items()} for method, row in lists.items()}
    )
    counted = [outcome.confusions for outcome in results if outcome.confusions]
    for method in counted[0] if counted else ():
        table[method] |= label_scores(torch.stack([counts[method] for counts in counted]).sum(0))
    for method in results[0].features if len(results) > 1 else ():
        if method != "target":
            sets = (torch.stack([outcome.features[name] for outcome in results]) for name in (method, "target"))
            table[method][f"frechet_{judge_name}"] = frechet_distance(*map(statistics, sets))
    return dict(table)
