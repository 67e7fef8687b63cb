"""Sample i of a model: its noise, its condition and its pixels. Previews, commands and the API all use this."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from common.config import flag
from common.errors import InputError, counted, did_you_mean, warn
from common.seeding import generators, randn
from common.world import World
from data.image_sets.dataset import ImageSet
from models.ddpm.guidance import Network, guided, unconditional
from models.ddpm.sampler import Noise, Sampler
from models.flow.sampler import FlowSampler
from pipelines.ddpm.decoding import Decoder
from pipelines.ddpm.model import Model
from pipelines.ddpm.options import SamplerOptions
from pipelines.ddpm.trial import Trial, trial_of

Conditions = Callable[[range], Tensor | None]  # of the samples with these indices

CHOOSING_SEED = -1  # for scores that choose a checkpoint or a setting: not the noise that is then reported on
SETTING_OF_FLAG = {
    "sampler": "method",
    "sample_steps": "steps",
    "spacing": "spacing",
    "eta": "eta",
    "variance": "variance",
}


@dataclass(frozen=True)
class Drawing:
    """A sample depends on the seed and its index alone, not on batches or ranks."""

    sampler: Any  # a Sampler or a FlowSampler
    shape: tuple[int, int, int]  # of what the network draws
    world: World
    seed: int = 0
    conditions: Conditions = lambda _indices: None
    decoder: Decoder = Decoder()
    trial: Trial | None = None
    guidance_in_words: str = ""

    def __str__(self) -> str:
        """What logs and eval.json call it."""
        sampler = self.sampler
        if type(sampler) is Sampler:
            return f"{sampler}{self.guidance_in_words}"
        steps = f", {counted(self.trial.steps, 'step')}" if self.trial else ""
        return f"{sampler.name}{steps}{self.guidance_in_words}"

    def inputs(self, indices: range) -> tuple[Noise, Tensor | None]:
        """The noise and the conditions of these samples, on the device."""
        rngs = generators(indices, self.seed, "image")

        def noise() -> Tensor:
            return randn(rngs, *self.shape).to(self.world.device)

        conditions = self.conditions(indices)
        return noise, None if conditions is None else conditions.to(self.world.device)

    def trajectory(self, indices: range) -> Iterator[tuple[Tensor, Tensor]]:
        """After each step: x, and the estimate of its end. Iterate inside `world.autocast()`."""
        noise, conditions = self.inputs(indices)
        return self.sampler.trajectory(noise(), noise, conditions)

    def values(self, indices: range) -> Tensor:
        """What the network draws: (len(indices), *shape)."""
        with self.world.autocast():
            for state, _estimate in self.trajectory(indices):
                x = state
        return x

    def __call__(self, indices: range) -> Tensor:
        """The samples as pictures: uint8 (len(indices), C, H, W)."""
        return self.decoder(self.values(indices))


def drawing_of(
    model: Model,
    cfg: SamplerOptions,
    world: World,
    conditions: Conditions | None = None,
    nets: tuple[Network, Network | None] | None = None,
    default_method: str = "dpm++",
) -> Drawing:
    """As the flags ask. A model with its own condition needs `conditions`. `nets` are its network and its guide's."""
    if model.condition_shape is None:
        conditions = _classes_in_turn(model.arch.classes, cfg.label)
    elif cfg.label is not None:
        raise InputError("--label is for classes, and this model's conditions come from its data: see --data-dir")
    assert conditions is not None

    net, guide = nets or (_network_of(model, cfg, world), _network_of(model.guide, cfg, world) if model.guide else None)
    net, in_words = _with_guidance(net, guide, model, cfg, world)
    sampler = _sampler_for(net, model, cfg, default_method)
    shape = model.arch.image_shape
    trial = trial_of(sampler, shape, conditions(range(1)))
    _refuse_unused_flags(sampler, trial, cfg)
    return Drawing(sampler, shape, world, cfg.seed, conditions, model.decoder(world.device), trial, in_words)


def conditions_from(images: ImageSet, model: Model) -> Conditions:
    """Sample i gets the condition of real image i. When those run out, they begin again."""
    if not len(images):
        raise InputError("this model needs a condition for each sample, and there are no images to take them from")
    cfg = model.config

    def conditions(indices: range) -> Tensor:
        items = [index % len(images) for index in indices]
        assert model.parts.condition is not None
        made = model.parts.condition(images.clean(items), images.labels(items), cfg)
        model.check_conditions(made)
        return made

    return conditions


def _classes_in_turn(classes: tuple[str, ...], label: str | None) -> Conditions:
    """`label`, or else each class in turn. None for a network with no classes."""
    if label is not None and not classes:
        raise InputError("--label needs a model that was trained with --conditional")
    if label is not None and label not in classes:
        raise InputError(f"no class {label!r}{did_you_mean(label, classes)} among {', '.join(classes[:20])}")

    def conditions(indices: range) -> Tensor | None:
        if not classes:
            return None
        labels = torch.tensor(indices, device="cpu") % len(classes)
        return labels.fill_(classes.index(label)) if label else labels

    return conditions


def _network_of(model: Model, cfg: SamplerOptions, world: World) -> Any:
    net = model.network(world.device, cfg.compile)
    return torch.compile(net) if cfg.compile else net


def _with_guidance(
    net: Network, guide: Network | None, model: Model, cfg: SamplerOptions, world: World
) -> tuple[Network, str]:
    """The network that a sampler gets, and what was done to it, in words."""
    takes_classes = model.condition_shape is None
    has_condition = bool(model.arch.classes) or not takes_classes
    own_weight = model.training.get("guidance", 1.0) if has_condition and guide is None else 1.0
    weight = own_weight if cfg.guidance is None else cfg.guidance
    if weight == 1:
        if guide is not None and world.is_main:
            warn("--guide changes nothing at --guidance 1: try 1.5 to 2.5")
        return net, ", guidance 1.0" if has_condition else ""

    interval = cfg.guidance_interval or tuple(model.training.get("guidance_interval") or ())
    if interval and not (len(interval) == 2 and interval[0] < interval[1]):
        raise InputError("--guidance-interval takes a lower t and a higher one, such as 0.1 1")
    where = f" for t from {interval[0]:g} to {interval[1]:g}" if interval else ""
    if guide is not None and model.guide is not None:
        return guided(net, guide, weight, interval), f", autoguidance {weight}{where} by {model.guide.origin}"
    if not has_condition:
        raise InputError("--guidance needs a model that was trained with --conditional; or see --guide")
    if model.training.get("label_dropout") == 0:
        raise InputError("--guidance needs a model that was trained with a --label-dropout above 0; or see --guide")
    return guided(net, unconditional(net, takes_classes), weight, interval), f", guidance {weight}{where}"


def _sampler_for(net: Network, model: Model, cfg: SamplerOptions, default_method: str) -> Sampler | FlowSampler:
    if model.process is None:
        training: Any = model.config
        return FlowSampler(net, model.parts.sampler, training, cfg.sample_steps or training.sample_steps)

    # A model's own variance is meant for taking every step. With fewer, the large one leaves noisy images.
    method = cfg.sampler or default_method
    takes_every_step = method == "ancestral" and cfg.sample_steps in (None, model.process.timesteps)
    own_variance = model.process.variance if takes_every_step and cfg.spacing != "logsnr" else "small"
    return model.parts.sampler(
        net,
        model.process,
        method=method,
        steps=cfg.sample_steps,
        spacing=cfg.spacing,
        eta=cfg.eta,
        variance=cfg.variance or own_variance,
    )


def _refuse_unused_flags(sampler: Sampler | FlowSampler, trial: Trial | None, cfg: SamplerOptions) -> None:
    """Or a table would compare settings that were all the same."""
    if isinstance(sampler, FlowSampler):
        used = {"steps"} if trial is None or trial.steps == sampler.steps else set()
    else:
        used = trial.settings_read if trial else set(SETTING_OF_FLAG.values())
    if type(sampler) is Sampler and cfg.computes_bound:
        used = used | {"variance"}
    for field, setting in SETTING_OF_FLAG.items():
        if getattr(cfg, field) and setting not in used:
            raise InputError(f"{sampler.name} does not use {flag(field)}: leave it out")
