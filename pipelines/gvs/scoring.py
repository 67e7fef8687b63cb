"""Scoring a model on pairs of views, each score beside its trivial baselines."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from common.journal import Once, every_time
from common.pixels import MOST_DB, psnr
from common.runtime.devices import full_fp32
from common.world import World
from data.gvs.classes import Classes
from data.gvs.scenes import Reader, Sample, Scene, stacked
from data.gvs.splits import spread
from models.gvs.model import GVS, Frame
from models.gvs.paths import poses_at
from models.gvs.perceptual import Perceptual, distance
from models.gvs.scores import confusion, disparity_error, label_scores
from models.similarity import frechet_distance, ssim, statistics

SHOWN = 6  # scenes in a preview or report
FITTED = 120  # training scenes that the baselines are fitted to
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
    """The results of one scene. Each dict is by method."""

    scores: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    confusions: dict[str, Tensor] = field(default_factory=dict)
    features: dict[str, Tensor] = field(default_factory=dict)
    pictures: dict[str, Tensor] = field(default_factory=dict)


class Baselines:
    """What the training scenes tell without any network: the median depth, and each class's mean colour."""

    def __init__(self, scenes: Sequence[Scene], reader: Reader) -> None:
        scenes = spread(scenes, FITTED)
        batch = stacked([reader.sample(scene, (0, 0)) for scene in scenes])
        self.median = batch.inverse_depth.nanmedian(0).values.nan_to_num()
        # For each weather and class: the sum of its pixels' colours, and their count.
        self.sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(256, 4, dtype=torch.float64))
        for scene, labels, photo in zip(scenes, batch.labels, batch.photo, strict=True):
            pixels = torch.cat([photo / 255, torch.ones_like(photo[:1])]).flatten(1).T.double()
            self.sums[scene.weather].index_add_(0, labels.flatten().long(), pixels)
        self.of_any_weather = torch.stack(list(self.sums.values())).sum(0)

    def painted(self, labels: Tensor, weather: str) -> Tensor:
        """A label map (H, W) in its classes' mean colours in that weather, or failing that in any."""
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
    feature_net: Perceptual | None = None,
    once: Once = every_time,
) -> list[Outcome]:
    """Score each scene once over the ranks, through the code that `render` uses. Without `baselines`, only ours.

    `paints` says whether stage 2 has begun, so that there are photos to score. `once` is a journal's.
    """
    shown = spread(range(len(scenes)), SHOWN)

    def score_scene(index: int) -> dict[str, Any]:
        scene = scenes[index]
        is_stereo = len(scene.shots) > 1
        sample = reader.sample(scene, scene.fixed_pair)
        poses = poses_at(torch.stack([-sample.t, torch.zeros(3)]))  # the target's camera, then the source's

        def render(style_photo: Tensor, poses: Tensor) -> list[Frame]:
            with world.autocast():
                z = net.style_of(style_photo[None])[0, 0] if paints else None
            return list(net.frames(sample.labels, z, sample.camera, poses, world.autocast))

        moved, still = render(sample.photo, poses)
        assert moved.chances is not None
        predicted = moved.chances.argmax(0)
        photos: dict[str, Any] = {"ours": moved.photo}
        labels = {"ours": predicted}
        depths = {"ours": still.inverse_depth}
        if baselines:
            other_photo = reader.sample(_other_scene(scenes, index), (0, 0), depth=False).photo
            photos["other style"] = render(other_photo, poses[:1])[0].photo
            photos["class colours"] = baselines.painted(predicted, scene.weather)
            if is_stereo:
                photos["no warp"] = still.photo
                photos["copy"] = sample.photo / 255
            labels["copy"] = sample.labels
            depths["median"] = baselines.median

        outcome = Outcome()
        if paints:
            _score_photos(outcome, photos, sample.target_photo / 255, feature_net, world)
        if is_stereo:
            for name, own in labels.items():
                outcome.confusions[name] = confusion(own, sample.target_labels, len(reader.classes))
        if sample.inverse_depth.isfinite().any() and not net.arch.flat:
            for name, rho in depths.items():
                error = disparity_error(rho[None], sample.inverse_depth[None], reader.size[1] * sample.disparity_scale)
                outcome.scores[name]["disparity_px"] = float(error)
        if index in shown:
            outcome.pictures = _pictures(net, sample, predicted, still, photos if paints else {}, reader)
        return {name: dict(values) for name, values in vars(outcome).items()}  # a journal holds only plain values

    results = world.map_items(once(score_scene), range(len(scenes)), "scenes" if baselines else None)
    return [Outcome(**result) for result in results]


def _other_scene(scenes: Sequence[Scene], index: int) -> Scene:
    """The next scene in another weather, or failing that the one half-way round the list."""
    later = [*scenes[index + 1 :], *scenes[: index + 1]]
    for scene in later:
        if scene.weather != scenes[index].weather:
            return scene
    return later[len(later) // 2 - 1]


def _score_photos(
    outcome: Outcome, photos: dict[str, Tensor], target: Tensor, feature_net: Perceptual | None, world: World
) -> None:
    for name, photo in photos.items():
        outcome.scores[name]["psnr"] = min(float(psnr(photo, target)), MOST_DB)
        outcome.scores[name]["ssim"] = float(ssim(photo[None], target[None]))
    if feature_net is None:
        return
    maps = {}
    for name, photo in (photos | {"target": target}).items():
        with full_fp32(world.device):
            maps[name] = feature_net.features(2 * photo[None].to(world.device) - 1)
        outcome.features[name] = maps[name][-1].mean((2, 3))[0].cpu()
    for name in photos:
        outcome.scores[name]["perceptual"] = float(distance(maps[name], maps["target"]))


def _pictures(
    net: GVS, sample: Sample, predicted: Tensor, still: Frame, photos: dict[str, Tensor], reader: Reader
) -> dict[str, Tensor]:
    """A row of a preview or report, by title."""
    pictures = {"input": coloured(sample.labels, reader.classes), "style": sample.photo / 255}
    if not net.arch.flat:
        pictures["disparity"] = shaded(still.inverse_depth, net.arch.near_plane)
        pictures["our labels"] = coloured(predicted, reader.classes)
    for name in ("ours", "class colours"):
        if name in photos:
            pictures[name] = photos[name]
    pictures["target"] = sample.target_photo / 255
    return pictures


def coloured(labels: Tensor, classes: Classes) -> Tensor:
    """A label map (H, W) as a picture (3, H, W) in its classes' colours. Unlabelled pixels are white."""
    colours = torch.tensor([*classes.colours, (255, 255, 255)]) / 255
    return colours[labels.long().clamp(max=len(classes))].permute(2, 0, 1)


def shaded(inverse_depth: Tensor, near: float) -> Tensor:
    """An inverse depth (H, W) as a grey picture (3, H, W), white at the `near` plane."""
    return (inverse_depth * near).clamp(0, 1).sqrt().expand(3, -1, -1)


def summary(results: Sequence[Outcome], feature_name: str = "") -> dict[str, dict[str, float]]:
    """Each method's scores over all scenes. `feature_name` is that of the network behind the Frechet distance."""
    by_scene: dict[tuple[str, str], list[float]] = defaultdict(list)
    for outcome in results:
        for method, scores in outcome.scores.items():
            for name, value in scores.items():
                by_scene[method, name].append(value)
    table: dict[str, dict[str, float]] = defaultdict(dict)
    for (method, name), values in by_scene.items():
        table[method][name] = mean(values)

    confusions = [outcome.confusions for outcome in results if outcome.confusions]
    if confusions:
        for method in confusions[0]:
            total = torch.stack([counts[method] for counts in confusions]).sum(0)
            table[method] |= label_scores(total)

    if len(results) > 1:  # a covariance needs two
        gaussians = {}
        for method in results[0].features:
            gaussians[method] = statistics(torch.stack([outcome.features[method] for outcome in results]))
        for method, gaussian in gaussians.items():
            if method != "target":
                table[method][f"frechet_{feature_name}"] = frechet_distance(gaussian, gaussians["target"])
    return dict(table)
