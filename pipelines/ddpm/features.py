"""Choosing and loading the network whose features are compared, and keeping the real images' features."""

import hashlib
import importlib.util
import io
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.checkpoint_file import read_weights
from common.errors import InputError, require
from common.runtime.devices import full_fp32
from common.runtime.files import Opener, atomic_write
from common.world import World
from data.array_files import reading
from data.image_sets.dataset import ImageData, ImageSet
from models.ddpm.feature_nets import Classifier, RandomConvNet
from models.similarity import Statistics, frechet_distance, statistics
from pipelines.ddpm import dinov2
from pipelines.pretrained import load_timm

INCEPTION_FILE = "weights-inception-2015-12-05-6726825d.pth"  # as torch-fidelity downloads it
FIT_VALUES = 2**27  # pixel values that the classifier and the Gaussian are fitted on, at most


@dataclass(frozen=True)
class FeatureNet:
    """A network whose features are compared, whichever kind it is."""

    name: str
    extract: Callable[[Tensor], Tensor]
    device: torch.device
    identity: str  # tells these weights from any others
    classify: Callable[[Tensor], Tensor] | None = None  # features to logits of the data's classes
    imagenet_logits: Callable[[Tensor], Tensor] | None = None  # for the Inception score
    description: str = ""
    as_in_papers: bool = False  # whether its figures can stand beside published ones

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """uint8 (B, C, H, W) to (B, D) on the CPU, always in fp32."""
        with full_fp32(self.device):
            return self.extract(images.to(self.device)).float().cpu()


def fitting_subset(images: ImageSet) -> ImageSet:
    """As many of the images as a classifier or a Gaussian is fitted on."""
    fit_in_memory = max(FIT_VALUES // images[[0]].numel(), 2)
    return images.subset(min(10_000, fit_in_memory))


def load_feature_net(name: str, weights: Path | None, real: ImageData, world: World) -> FeatureNet:
    """`name` is inception, dinov2, mlp, random-cnn, a timm model, or auto, which needs no download."""
    inception = weights or Path(torch.hub.get_dir()) / "checkpoints" / INCEPTION_FILE
    if name == "auto":
        if weights or (inception.is_file() and importlib.util.find_spec("torch_fidelity")):
            name = "inception"
        elif len(real.classes) > 1:
            name = "mlp"
        else:
            name = "random-cnn"

    if name == "inception":
        return _inception(inception, world.device)
    if name == "random-cnn":
        net = RandomConvNet(real.channels).to(world.device)
        return FeatureNet(name, net, world.device, name, description="three untrained convolutions")
    if name in dinov2.SHORT_NAMES or "_dinov2" in name:
        return _dinov2(name, weights, world.device)
    if name != "mlp":
        return _timm(name, weights, world.device)
    if len(real.classes) < 2:
        raise InputError(f"--features mlp needs labels, and {real.name} has none: use random-cnn or a timm model")
    images = fitting_subset(real.train)
    all_of_them = range(len(images))
    mlp = world.from_main(lambda: Classifier(images[all_of_them], images.labels(all_of_them), len(real.classes)))
    return FeatureNet(name, mlp, torch.device("cpu"), _digest(mlp), mlp.head, description="a small MLP classifier")


def _digest(net: torch.nn.Module) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for tensor in net.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def _inception(path: Path, device: torch.device) -> FeatureNet:
    module = require("torch_fidelity.feature_extractor_inceptionv3", "torch-fidelity")
    if not path.is_file():
        raise InputError(f"FID needs {path}: download {module.URL_INCEPTION_V3} to there, or give --feature-weights")
    checked = io.BytesIO()  # torch-fidelity would unpickle the file without restriction
    torch.save(read_weights(path), checked)
    checked.seek(0)
    try:
        net = module.FeatureExtractorInceptionV3("inception", ["2048"], feature_extractor_weights_path=checked)
    except (RuntimeError, TypeError):
        raise InputError(f"{path} is not {INCEPTION_FILE}; other Inception weights give other numbers") from None
    net.to(device)
    return FeatureNet(
        "inception",
        lambda images: net(images.expand(-1, 3, -1, -1))[0],
        device,
        _digest(net),
        imagenet_logits=partial(F.linear, weight=net.fc.weight.detach().cpu()),  # no bias, as in the score's first code
        description="Inception-v3 of 2015-12-05",
        as_in_papers=True,
    )


def _dinov2(name: str, weights: Path | None, device: torch.device) -> FeatureNet:
    timm_name = dinov2.SHORT_NAMES.get(name, name)
    net = dinov2.DINOv2(timm_name, weights).to(device).eval()
    is_published = dinov2.PUBLISHED.startswith(timm_name)  # timm lets one leave out what follows the dot
    return FeatureNet(name, net, device, _digest(net), description=timm_name, as_in_papers=is_published)


def _timm(name: str, weights: Path | None, device: torch.device) -> FeatureNet:
    remedy = "--features takes inception, dinov2, mlp, random-cnn or a model of timm's"
    net = load_timm(name, weights, remedy, num_classes=0).to(device).eval()
    config = require("timm").data.resolve_model_data_config(net)
    mean = torch.tensor(config["mean"], device=device).view(-1, 1, 1)
    std = torch.tensor(config["std"], device=device).view(-1, 1, 1)

    def extract(images: Tensor) -> Tensor:
        resized = F.interpolate(images / 255, config["input_size"][1:], mode="bilinear", antialias=True)
        return net((resized - mean) / std)

    return FeatureNet(name, extract, device, _digest(net))


def cached_features(net: FeatureNet, images: ImageSet, cache: Path, batch: int, world: World) -> Tensor | None:
    """Features (N, D) of real images, which are the same for every model that is scored. Only rank 0 gets them."""
    key = hashlib.blake2b(f"{net.identity} {images.cached.checksum}".encode() + images.rows.tobytes(), digest_size=12)
    path = cache / f"{key.hexdigest()}.features.npz"
    features = None
    if world.is_main:
        with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(path) as file:
            features = torch.from_numpy(file["features"])
    if world.from_main(lambda: features is not None):
        return features

    label = "real features" if len(images) > 5000 else None  # of a progress bar
    dimensions = net(images[[0]]).shape[1]
    own = own_features(lambda indices: net(images[indices]), len(images), dimensions, batch, world, label)
    features = joined_on_main(own, world)
    if not world.is_main:
        return None
    with atomic_write(path) as file:
        np.savez(file, features=features.numpy())
    return features


def own_features(
    work: Callable[[range], Tensor], count: int, dimensions: int, batch: int, world: World, label: str | None = None
) -> Tensor:
    """The features (n, D) of this rank's share of `count` images. FID's take 400 MB, so they are never held twice."""
    mine = world.share(count)
    features = torch.empty(len(mine), dimensions)

    def fill(indices: range) -> None:
        features[indices.start - mine.start : indices.stop - mine.start] = work(indices)

    world.map_share(fill, count, batch, label)
    return features


def joined_on_main(own: Tensor, world: World) -> Tensor:
    """All ranks' features in order on rank 0, and none on the others."""
    return own if world.size == 1 else torch.cat([own[:0], *world.concat_on_main([own])])


def pooled_statistics(features: Tensor, count: int, world: World) -> Statistics:
    """The mean and covariance of all ranks' `count` features. Only these two travel, not the features (n, D)."""
    n, dimensions = features.shape
    own_mean = features[:1].double().sum(0)  # of a rank with one feature or none
    own_covariance = torch.zeros(dimensions, dimensions, dtype=torch.float64)
    if n > 1:
        own_mean, own_covariance = statistics(features)

    mean = world.sum(own_mean * (n / count))
    offset = own_mean - mean
    within = own_covariance * ((n - 1) / (count - 1))
    between = offset.outer(offset) * (n / (count - 1))
    return mean, world.sum(within + between)


def distance_from(
    reference: Statistics, features_of: Callable[[range], Tensor], count: int, batch: int, world: World
) -> float:
    """The Frechet distance of `count` samples, on every rank."""
    features = own_features(features_of, count, len(reference[0]), batch, world)
    drawn = pooled_statistics(features, count, world)
    return world.from_main(lambda: frechet_distance(drawn, reference))


def read_statistics(path: Path, net: FeatureNet, image_size: tuple[int, ...], dimensions: int) -> Statistics:
    """A .npz with `mu` and `sigma`, as pytorch-fid's, EDM's and ADM's have. Ours also says what they are of."""
    with reading(path), zipfile.ZipFile(path) as archive:
        if not {"mu.npy", "sigma.npy"} <= set(archive.namelist()):
            raise ValueError("it needs the arrays mu and sigma")
        with np.load(path) as file:
            mean = torch.from_numpy(file["mu"].astype(np.float64))
            covariance = torch.from_numpy(file["sigma"].astype(np.float64))
            their_height, their_width = file.get("image_size", image_size)
            their_net = str(file.get("network", net.name))
    if mean.shape != (dimensions,) or covariance.shape != (dimensions, dimensions):
        raise InputError(f"{path} describes {mean.numel()} features and the network gives {dimensions}: see --features")
    if their_net != net.name:
        raise InputError(f"{path} describes the features of {their_net}, not of {net.name}: see --features")
    height, width = image_size
    if (their_height, their_width) != (height, width):
        raise InputError(
            f"{path} describes images of {their_width} x {their_height}, and these are {width} x {height}: resize"
            " samples with --image-size, or give --data-dir in place of --stats"
        )
    return mean, covariance


def write_statistics(
    path: Path, statistics: Statistics, net: FeatureNet, image_size: tuple[int, ...], open_file: Opener = atomic_write
) -> None:
    """In the format that `read_statistics` reads."""
    mean, covariance = statistics
    with open_file(path) as file:
        np.savez(file, mu=mean.numpy(), sigma=covariance.numpy(), network=net.name, image_size=image_size)
