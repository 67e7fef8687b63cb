"""A small image classifier, to copy as the start of a new paper. docs/new-paper.md walks through it.

    python examples/train_template.py                     # made-up shapes; the same command resumes
    python examples/train_template.py evaluate --checkpoint runs/default/template
    python examples/train_template.py --data-dir pets --run-dir runs/pets   # a folder of images for each class

It starts a rank for each GPU, and runs unchanged under torchrun and slurm/train.sbatch.
"""

import math
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision import transforms

sys.path.append(str(Path(__file__).resolve().parent.parent))  # finds Quintet from examples/; not needed once installed

from common import EvaluateConfig, Run, RunConfig, World, option, run_command
from data.image_folder import read_image_folder
from data.images import open_rgb
from models.batch_norm import sync_batch_norm


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """Each field is a flag. A resumed run may change only the `free` ones."""

    data_dir: Path | None = option(None, "a folder of images for each class (default: made-up shapes)", free=True)
    image_size: int = option(32, "side of the network's input, in pixels", least=8, most=2048)
    width: int = option(16, "channels of the network's first layer", least=1, most=1024)
    dropout: float = option(0.1, "share of the features that are dropped in training", least=0, most=1)
    lr: float = option(3e-3, "peak learning rate of AdamW", least=0)

    # New defaults for settings that every script has.
    steps: int = 400
    global_batch: int = 32
    log_every: int = 20
    eval_every: int = 100


PRESETS = {
    "smoke": {"steps": 20, "global_batch": 12, "image_size": 16, "width": 4, "dropout": 0},  # for ./run conform
    "demo": {"steps": 2000, "eval_every": 500},
}


class Images(Dataset):
    """Any map-style Dataset works. Draw from torch, numpy.random or random as usual: each sample gets its own seed."""

    def __init__(self, samples: list[tuple[Path, int]], size: int, augment: bool) -> None:
        if augment:
            crop = [transforms.RandomResizedCrop(size, scale=(0.5, 1)), transforms.RandomHorizontalFlip()]
        else:
            crop = [transforms.Resize(size), transforms.CenterCrop(size)]
        self.transform = transforms.Compose([*crop, transforms.ToTensor()])
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        file, label = self.samples[index]
        return self.transform(open_rgb(file)), label


def build_network(cfg: Config, num_classes: int) -> nn.Module:
    """Any module that takes images (B, 3, H, W) to logits (B, num_classes)."""
    layers: list[nn.Module] = []
    channels = 3
    for width in (cfg.width, 2 * cfg.width, 4 * cfg.width):
        layers.append(nn.Conv2d(channels, width, kernel_size=3, stride=2, padding=1, bias=False))
        layers.append(nn.BatchNorm2d(width))
        layers.append(nn.SiLU())
        channels = width
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(cfg.dropout), nn.Linear(channels, num_classes)]
    return nn.Sequential(*layers, *head)


def train(cfg: Config, world: World) -> None:
    """Train the classifier, or go on training it."""
    folder = read_image_folder(cfg.data_dir, cfg.skip_unreadable)
    train_set = Images(folder.train, cfg.image_size, augment=True)
    val_set = Images(folder.val, cfg.image_size, augment=False)
    cfg = cfg.resolved(len(train_set), world.size)  # turns --epochs into steps

    def cosine_decay(steps_done: int) -> float:
        return (1 + math.cos(math.pi * steps_done / cfg.steps)) / 2

    net = build_network(cfg, len(folder.classes))
    net = sync_batch_norm(net).to(world.device)  # so that N ranks train the model that one rank would
    optimizer = torch.optim.AdamW(net.parameters(), cfg.lr, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, cosine_decay)

    # Each keyword's state_dict() is saved, and restored on resume. If you add a network or an optimiser, add it here.
    run = Run(cfg, world, folder.metadata, net=net, optimizer=optimizer, scheduler=scheduler)
    model = run.data_parallel(net)

    for step, micro_batches in run.batches(train_set):
        for images, labels in micro_batches:  # just one, unless --micro-batch splits the batch
            with world.autocast():
                logits = model(images)  # plain net(images) would not average gradients over the ranks
            loss = F.cross_entropy(logits.float(), labels)  # the mean over these samples
            run.backward(loss)
            run.log(loss=loss)  # a tensor: .item() would make the host wait for the GPU

        grad_norm = run.step(optimizer, max_norm=1.0)
        run.log(grad_norm=grad_norm, lr=optimizer.param_groups[0]["lr"])
        scheduler.step()

        if cfg.due(step, cfg.eval_every):
            correct = classify(net, val_set, cfg.micro_batch or cfg.global_batch, cfg.workers, world)
            run.log(val_accuracy=fmean(correct))

        run.save_if_due(highest="val_accuracy")  # in every step: after Ctrl-C or a signal, it saves and exits


@torch.no_grad()
def classify(net: nn.Module, dataset: Dataset, batch_size: int, workers: int | None, world: World) -> list[bool]:
    """Whether each image is classified rightly. The ranks share the work, and all get the whole result."""
    net.eval()
    correct = []
    for images, labels in world.batches(dataset, batch_size, workers):
        with world.autocast():
            logits = net(images)
        correct += (logits.argmax(dim=1) == labels).tolist()
    net.train()
    return world.concat(correct)


def evaluate(cfg: EvaluateConfig, world: World) -> None:
    """Score a checkpoint, beside the baseline of always naming the commonest class."""
    saved = cfg.load_checkpoint(Config, world)
    skip_unreadable = cfg.skip_unreadable or saved.config.skip_unreadable
    folder = read_image_folder(cfg.data_dir or saved.config.data_dir, skip_unreadable)
    samples = folder.samples_to_score(saved.metadata)
    world.print(f"{len(samples):,} images to score, {world}")
    if cfg.dry_run:
        return

    net = build_network(saved.config, len(saved.metadata["classes"])).to(world.device)
    net.load_state_dict(saved.state["net"])
    dataset = Images(samples, saved.config.image_size, augment=False)
    correct = classify(net, dataset, cfg.batch_size, cfg.workers, world)

    if world.is_main:
        class_sizes = Counter(label for _, label in samples)
        scores = {"accuracy": fmean(correct), "commonest class": max(class_sizes.values()) / len(samples)}
        mistakes = [
            f"{file.parent.name}/{file.name}" for (file, _), right in zip(samples, correct, strict=True) if not right
        ]
        cfg.write_scores(saved, scores, images=len(correct), mistakes=mistakes)


if __name__ == "__main__":
    run_command([train, evaluate], PRESETS)
